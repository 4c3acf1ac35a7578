#include <starling/actors/algorithms/optimizers/selection.hpp>

namespace starling {
namespace {

constexpr auto error_name = "selection.error";

class selecting : public optimizer {
public:
  selecting(std::unique_ptr<optimizer> inner, compression codecs)
      : inner_(std::move(inner)), codecs_(std::move(codecs)) {}

  /// The error is stepped whole, so all groups have one momentum.
  void tune(std::vector<group_settings> by_segment) override {
    by_segment.resize(std::min<size_t>(by_segment.size(), 1));
    inner_->tune(std::move(by_segment));
  }

  std::optional<tensor> step(const kernels::update& update) override {
    const auto& sketch = codecs_.sketch;
    if (error_.empty())
      error_ = tensor::zeros(codecs_.gradient_size, update.theta.where());
    const kernels::segment whole{.size = error_.size()};
    if (!inner_->step({.theta = error_,
                       .gradient = update.gradient,
                       .segments = {&whole, 1},
                       .lr = -1,
                       .gradient_factor = update.gradient_factor,
                       .scale = update.scale,
                       .lag = update.lag,
                       .is_in_place = true}))
      return std::nullopt;
    chosen_ = std::make_shared<sparse_vector>(
        kernels::top_k(sketch ? kernels::estimates(error_, *sketch) : error_, codecs_.k).value());
    // The paper subtracts the sketch of the step. Clearing its cells, as its code does, is stabler.
    const auto spent = sketch ? kernels::sketch(*chosen_, *sketch).indices : chosen_->indices;
    kernels::clear(error_, spent);
    inner_->forget(spent);
    return kernels::plus(update.theta, static_cast<float>(-update.lr),
                         paced(*chosen_, update.segments));
  }

  shared_sparse chosen() const override { return chosen_; }

  void save(saved_state& out) const override {
    inner_->save(out);
    out.copy(error_name, error_);
  }

  void restore(const saved_state& in, const tensor& parameters) override {
    const auto like = tensor::uninitialized(codecs_.gradient_size, parameters.where());
    inner_->restore(in, like);
    error_ = in.like(error_name, like);
  }

private:
  std::unique_ptr<optimizer> inner_;
  compression codecs_;
  tensor error_;
  shared_sparse chosen_;
};

} // namespace

std::unique_ptr<optimizer> make_selecting_optimizer(std::unique_ptr<optimizer> inner,
                                                    const compression& codecs) {
  return std::make_unique<selecting>(std::move(inner), codecs);
}

} // namespace starling
