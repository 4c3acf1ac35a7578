#include <cmath>

#include <fmt/format.h>

#include <starling/actors/algorithms/extensions/adapters.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

/// `row_at(index)` is a tensor of that length.
tensor stacked(size_t rows, size_t length, auto row_at) {
  auto all = tensor::uninitialized(rows * length);
  for (size_t index = 0; index < rows; ++index)
    std::ranges::copy(row_at(index).to({}).values(), all.mutable_data() + index * length);
  return all;
}

tensor result_of(const std::string& name, const std::vector<float>& values, size_t length) {
  if (values.size() != length)
    throw std::runtime_error(fmt::format(
        "{} has returned {} values; return {}, one for each column", name, values.size(), length));
  return tensor::of(values);
}

class adapted_rule : public robust::rule {
public:
  explicit adapted_rule(config::chosen<custom_rule> own) : own_(std::move(own)) {}

  tensor apply(const kernels::row_set& rows, const robust::context& round) const override {
    const auto count = static_cast<size_t>(rows.count());
    const auto all = stacked(count, rows.length(), [&](size_t row) {
      return sum_of(rows, {{.row = static_cast<int>(row), .factor = 1}});
    });
    const auto values = own_.code->aggregate({.gradients = {all.values(), count, rows.length()},
                                              .faulty = round.faulty,
                                              .seed = round.draws->seed(),
                                              .keys = own_.keys});
    return result_of(own_.code->name, values, rows.length()).to(rows.where());
  }

  int rows_needed(int faulty) const override {
    return own_.code->rows_per_liar * faulty + own_.code->rows_beyond;
  }

private:
  config::chosen<custom_rule> own_;
};

class adapted_staleness_rule : public admission_rule {
public:
  explicit adapted_staleness_rule(config::chosen<custom_staleness_rule> own)
      : own_(std::move(own)) {}

  std::optional<double> weigh(int64_t staleness, int live_workers) override {
    const auto weight = own_.code->weigh({staleness, live_workers, own_.keys});
    if (weight && (!std::isfinite(*weight) || *weight < 0))
      throw std::runtime_error(
          fmt::format("{} has returned the weight {}; return a finite one from 0 up",
                      own_.code->name, *weight));
    return weight;
  }

private:
  config::chosen<custom_staleness_rule> own_;
};

/// A payload has one byte before the codec's own, since an empty one stands for non-finite values.
class adapted_codec : public codec {
public:
  adapted_codec(config::chosen<custom_codec> own, size_t size)
      : own_(std::move(own)), size_(size), bytes_max_(own_.code->bytes_max(size, own_.keys)) {}

  tensor encode(const tensor& values) const override {
    if (!kernels::all_finite(values))
      return {};
    const auto bytes = own_.code->encode(values.to({}).values(), own_.keys);
    if (bytes.size() > bytes_max_)
      throw std::runtime_error(
          fmt::format("{} has made {} bytes, and its bytes_max is {}; raise it", own_.code->name,
                      bytes.size(), bytes_max_));
    auto payload = tensor::uninitialized(1 + bytes.size(), {}, dtype::uint8);
    *payload.mutable_data<uint8_t>() = form;
    std::ranges::copy(bytes, payload.mutable_data<uint8_t>() + 1);
    return payload;
  }

  decoded decode(const tensor& payload, device where) const override {
    if (payload.empty())
      return {.result = outcome::non_finite};
    if (payload.type() != dtype::uint8 || payload.size() > usual_bytes() ||
        *payload.data<uint8_t>() != form)
      return {.result = outcome::malformed};
    auto values = tensor::zeros(size_);
    if (!own_.code->decode({payload.data<uint8_t>() + 1, payload.size() - 1},
                           {values.mutable_data(), size_}, own_.keys))
      return {.result = outcome::malformed};
    return kernels::all_finite(values) ? decoded{.dense = values.to(where)}
                                       : decoded{.result = outcome::non_finite};
  }

  size_t usual_bytes() const override { return 1 + bytes_max_; }

private:
  static constexpr uint8_t form = 3; ///< After those of compression/payload.cpp.

  config::chosen<custom_codec> own_;
  size_t size_;
  size_t bytes_max_;
};

} // namespace

std::shared_ptr<const robust::rule> adapted(config::chosen<custom_rule> rule) {
  return std::make_shared<adapted_rule>(std::move(rule));
}

rule_factory adapted(config::chosen<custom_staleness_rule> rule) {
  return [own = std::move(rule)] { return std::make_unique<adapted_staleness_rule>(own); };
}

shared_codec adapted(config::chosen<custom_codec> coder, size_t size) {
  return std::make_shared<adapted_codec>(std::move(coder), size);
}

tensor forge_with(const config::chosen<custom_attack>& attack, const tensor& own,
                  std::span<const tensor> honest, int faulty, uint64_t seed) {
  const size_t count = attack.code->needs_honest ? honest.size() : 0;
  const auto all = stacked(count, own.size(), [&](size_t row) { return honest[row]; });
  const auto values = attack.code->forge({.own = own.to({}).values(),
                                          .honest = {all.values(), count, own.size()},
                                          .faulty = faulty,
                                          .seed = seed,
                                          .keys = attack.keys});
  return result_of(attack.code->name, values, own.size());
}

} // namespace starling
