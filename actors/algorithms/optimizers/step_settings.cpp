#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <map>

#include <fmt/format.h>

#include <starling/actors/algorithms/optimizers/step_settings.hpp>

namespace starling {
namespace {

constexpr size_t group_fields = sizeof(group_settings) / sizeof(double);
using group_bits = std::array<int64_t, group_fields>;

bool is_sound(const group_settings& group) {
  // The kernels take floats.
  return std::ranges::all_of(std::bit_cast<std::array<double, group_fields>>(group),
                             [](double value) { return value >= 0 && value <= FLT_MAX; });
}

} // namespace

tensor step_settings::encode() const {
  std::vector<int64_t> numbers;
  for (const auto& group : groups)
    std::ranges::copy(std::bit_cast<group_bits>(group), std::back_inserter(numbers));
  numbers.insert(numbers.end(), unused.begin(), unused.end());
  return numbers.empty() ? tensor() : tensor::of(numbers);
}

std::optional<step_settings> step_settings::decode(const tensor& numbers,
                                                   const trained_tensors& parts) {
  if (numbers.size() < parts.groups * group_fields ||
      (!numbers.empty() && numbers.type() != dtype::int64))
    return std::nullopt;
  std::span rest(numbers.data<int64_t>(), numbers.size());
  step_settings result;
  for (; result.groups.size() < parts.groups; rest = rest.subspan(group_fields)) {
    group_bits bits{};
    std::ranges::copy(rest.first(group_fields), bits.begin());
    if (!is_sound(result.groups.emplace_back(std::bit_cast<group_settings>(bits))))
      return std::nullopt;
  }
  if (std::ranges::adjacent_find(rest, std::greater_equal{}) != rest.end() ||
      (!rest.empty() && (rest.front() < 0 || rest.back() >= std::ssize(parts.tensors))))
    return std::nullopt;
  result.unused.assign(rest.begin(), rest.end());
  return result;
}

size_t step_settings::bytes_max(const trained_tensors& parts) {
  return parts.groups * sizeof(group_settings) + parts.tensors.size() * sizeof(int64_t);
}

step_settings step_settings::common(std::span<const step_settings> all, int faulty) {
  std::map<int64_t, int> idle;
  for (const auto& next : all)
    for (const int64_t index : next.unused)
      ++idle[index];
  step_settings result{.groups = all.front().groups};
  // With so few that the liars could be half of them, only unanimity is safe.
  const int users_max = std::ssize(all) > 2 * int64_t{faulty} ? faulty : 0;
  for (const auto& [index, count] : idle)
    if (std::ssize(all) - count <= users_max)
      result.unused.push_back(index);
  return result;
}

std::vector<kernels::segment> step_settings::segments(const trained_tensors& parts, size_t size,
                                                      double weight_decay) const {
  if (parts.tensors.empty())
    return {{.size = size, .weight_decay = static_cast<float>(weight_decay)}};
  std::vector<kernels::segment> all;
  all.reserve(parts.tensors.size());
  for (const auto& part : parts.tensors) {
    const auto own =
        groups.empty() ? group_settings{.lr = 1, .weight_decay = weight_decay} : groups[part.group];
    all.push_back({.size = part.size,
                   .lr_factor = static_cast<float>(own.lr),
                   .weight_decay = static_cast<float>(own.weight_decay)});
  }
  for (const int64_t index : unused)
    all.at(index).active = false;
  return all;
}

std::vector<group_settings> step_settings::by_tensor(const trained_tensors& parts) const {
  std::vector<group_settings> all(groups.empty() ? 0 : parts.tensors.size());
  for (size_t index = 0; index < all.size(); ++index)
    all[index] = groups.at(parts.tensors[index].group);
  return all;
}

std::optional<std::string> objection_to_lr(double lr, const trained_tensors& parts) {
  if (!std::isfinite(lr) || lr < 0)
    return fmt::format("keeps its learning rate, since {} is not a finite number of at least 0",
                       lr);
  if (parts.groups > 0)
    return "takes its learning rates from the workers' own optimizer; set them there";
  return std::nullopt;
}

sparse_vector paced(const sparse_vector& step, std::span<const kernels::segment> segments) {
  sparse_vector result{.size = step.size};
  result.indices.reserve(step.indices.size());
  result.values.reserve(step.indices.size());
  size_t next = 0;
  for (size_t end = 0; const auto& part : segments) {
    for (end += part.size; next < step.indices.size() && step.indices[next] < end; ++next) {
      if (!part.active)
        continue;
      result.indices.push_back(step.indices[next]);
      result.values.push_back(step.values[next] * part.lr_factor);
    }
  }
  return result;
}

tensor decay_of(const tensor& parameters, std::span<const kernels::segment> segments) {
  std::vector<kernels::segment> rates(segments.size());
  std::ranges::transform(segments, rates.begin(), [](const kernels::segment& part) {
    return kernels::segment{
        .size = part.size, .lr_factor = part.weight_decay, .active = part.active};
  });
  auto result = tensor::zeros(parameters.size(), parameters.where());
  tensor no_velocity;
  kernels::sgd_step(
      {.theta = result, .gradient = parameters, .segments = rates, .lr = -1, .is_in_place = true},
      kernels::sgd_parameters{}, no_velocity);
  return result;
}

} // namespace starling
