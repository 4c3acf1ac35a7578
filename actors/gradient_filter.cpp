#include <vector>

#include <starling/actors/gradient_filter.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {

tensor gradient_filter::apply(const tensor& gradient) {
  const float clip = settings_.clip ? kernels::clip_factor(gradient, *settings_.clip) : 1.0F;
  const float share = clip * static_cast<float>(1 - settings_.dampening);
  if (share == 1 && settings_.momentum == 0)
    return gradient;
  std::vector<kernels::term> terms{{.factor = share, .values = gradient}};
  if (!momentum_.empty())
    terms.push_back({.factor = static_cast<float>(settings_.momentum),
                     .values = momentum_.to(gradient.where())});
  auto result = kernels::weighted_sum(terms);
  if (settings_.momentum != 0 && kernels::all_finite(result))
    momentum_ = result;
  return result;
}

} // namespace starling
