#include <algorithm>
#include <cmath>
#include <utility>

#include <starling/runtime/node/loop/buffer_changes.hpp>

namespace starling {
namespace {

/// "norm." for "norm.running_mean".
std::string module_prefix_of(const std::string& name) {
  return name.substr(0, name.rfind('.') + 1);
}

/// The shared values after the model has rounded them to its own type. The rounding is no change.
template <class Wide>
std::vector<Wide> as_loaded(const named_tensor& item, const Wide* shared) {
  std::vector<Wide> values(item.size());
  std::vector<char> narrow(values.size() * item.type->bytes);
  item.type->store(reinterpret_cast<const char*>(shared), values.size(), narrow.data());
  item.type->load(narrow.data(), values.size(), reinterpret_cast<char*>(values.data()));
  return values;
}

tensor integer_increments(const layout& tensors, const tensor& loaded, const tensor& now) {
  // Unsigned, so that a difference which overflows wraps round as the server's sum does.
  const auto* shared = loaded.data<uint64_t>();
  const auto* own = now.data<uint64_t>();
  auto increments = tensor::uninitialized(loaded.size(), {}, dtype::int64);
  for (size_t index = 0; const auto& item : tensors) {
    if (item.home != storage::integer_buffers)
      continue;
    for (const uint64_t start : as_loaded(item, shared + index)) {
      increments.mutable_data<uint64_t>()[index] =
          own[index] == start ? 0 : own[index] - shared[index];
      ++index;
    }
  }
  return increments;
}

/// The share of each norm's running statistics that the batches have replaced, by its prefix.
std::map<std::string, double> shares_replaced(const layout& tensors, const buffer_state& now,
                                              const tensor& increments) {
  std::map<std::string, double> shares;
  for (size_t end = 0; const auto& item : tensors) {
    if (item.home != storage::integer_buffers)
      continue;
    end += item.size();
    const auto norm = now.norm_momenta.find(module_prefix_of(item.name));
    if (norm == now.norm_momenta.end() || item.name != norm->first + "num_batches_tracked" ||
        item.size() != 1)
      continue;
    const double batches = std::max(1.0, static_cast<double>(increments.data<int64_t>()[end - 1]));
    const auto total = static_cast<double>(now.values.integers.data<int64_t>()[end - 1]);
    shares[norm->first] = norm->second > 0 ? 1 - std::pow(1 - norm->second, batches)
                                           : batches / std::max(batches, total);
  }
  return shares;
}

} // namespace

buffer_set buffer_changes(const layout& tensors, const buffer_set& loaded, const buffer_state& now,
                          float momentum, bool may_be_stale) {
  buffer_set changes{.reals = tensor::uninitialized(loaded.reals.size()),
                     .integers = integer_increments(tensors, loaded.integers, now.values.integers)};
  auto replaced = shares_replaced(tensors, now, changes.integers);
  const float* shared = loaded.reals.data();
  const float* own = now.values.reals.data();
  for (size_t index = 0; const auto& item : tensors) {
    if (item.home != storage::real_buffers)
      continue;
    const double measured = replaced.try_emplace(module_prefix_of(item.name), 1).first->second;
    const float share = may_be_stale ? std::max(momentum, static_cast<float>(measured)) : momentum;
    for (const float start : as_loaded(item, shared + index)) {
      const bool is_infinite =
          stands_for_infinity(shared[index]) || stands_for_infinity(own[index]);
      changes.reals.mutable_data()[index] =
          is_infinite ? own[index] : shared[index] + (own[index] - start) / share;
      ++index;
    }
  }
  return changes;
}

tensor counter_finder::take_assignments(const layout& tensors, const tensor& values,
                                        tensor& increments, int64_t batches) {
  has_counted_.resize(increments.size());
  std::vector<int64_t> triples;
  for (size_t index = 0; const auto& item : tensors) {
    if (item.home != storage::integer_buffers)
      continue;
    const bool is_norms = item.name.ends_with("num_batches_tracked");
    for (const size_t end = index + item.size(); index < end; ++index) {
      auto& increment = increments.mutable_data<int64_t>()[index];
      const bool is_counter = is_norms || (increment == batches && has_counted_[index]);
      has_counted_[index] = increment == batches;
      if (is_counter || increment == 0)
        continue;
      const int64_t now = values.data<int64_t>()[index];
      // As unsigned, since the increment may have wrapped round.
      const auto before =
          static_cast<uint64_t>(now) - static_cast<uint64_t>(std::exchange(increment, 0));
      triples.insert(triples.end(),
                     {static_cast<int64_t>(index), static_cast<int64_t>(before), now});
    }
  }
  return tensor::of(triples);
}

} // namespace starling
