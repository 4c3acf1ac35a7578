#include <array>
#include <utility>

#include <starling/actors/worker/stream_model.hpp>

namespace starling {

bool stream_model::step(const contribution& computed, double lr) {
  const auto& inner = setup_->filter.optimizer;
  const auto& gradient = computed.gradient;
  if (std::isinf(computed.loss) || !kernels::all_finite(gradient))
    return false;
  if (!optimizer_) {
    values_.parameters = values_.parameters.to(gradient.where());
    optimizer_ = make_optimizer(inner);
    optimizer_->restore(std::exchange(restored_, {}), values_.parameters);
  }
  const auto next = own_step(*optimizer_, inner, setup_->parts, computed.how,
                             {.theta = values_.parameters, .gradient = gradient, .lr = lr});
  if (next)
    values_.parameters = *next;
  else // Its state is spoilt.
    optimizer_.reset();
  return next.has_value();
}

void stream_model::merge(const fragment_merge& next) {
  const auto& whole = values_.parameters;
  const auto [first, size] = next.place;
  auto fresh = next.values.parameters.to(whole.where());
  if (next.keep != 0)
    fresh = kernels::weighted_sum(
        std::array<kernels::term, 2>{{{next.keep, whole.part(first, size)}, {1, fresh}}});
  if (first + size == whole.size())
    values_.buffers = next.values.buffers;
  values_.parameters = tensor::joined(std::array{
      whole.part(0, first), fresh, whole.part(first + size, whole.size() - first - size)});
}

tensor stream_model::change(extent place, const tensor& base) const {
  const auto own = values_.parameters.part(place.first, place.size);
  return kernels::weighted_sum(
      std::array<kernels::term, 2>{{{1, base.to(own.where())}, {-1, own}}});
}

saved_state stream_model::optimizer_state() const {
  auto state = restored_;
  if (optimizer_)
    optimizer_->save(state);
  return state;
}

} // namespace starling
