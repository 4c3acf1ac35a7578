#include <set>
#include <utility>

#include <starling/actors/algorithms/stream_settings.hpp>

namespace starling {
namespace {

size_t size_of(std::span<const slice> tensors) {
  size_t size = 0;
  for (const auto& own : tensors)
    size += own.size;
  return size;
}

/// The place to cut that is nearest to `wanted`.
size_t cut_near(std::span<const slice> tensors, size_t wanted) {
  constexpr size_t band = 64;
  size_t first = 0;
  for (const auto& own : tensors) {
    if (wanted < first + own.size) {
      const size_t unit = own.row_size * (own.size >= 2 * band * own.row_size ? band : 1);
      return first + std::min(own.size, (wanted - first + unit / 2) / unit * unit);
    }
    first += own.size;
  }
  return first;
}

stream_fragment fragment_between(std::span<const slice> tensors, size_t from, size_t to) {
  stream_fragment made{.place = {from, to - from}};
  size_t first = 0;
  for (int64_t index = 0; auto own : tensors) {
    const size_t begin = std::max(first, from);
    const size_t end = std::min(first += own.size, to);
    if (begin < end) {
      own.size = end - begin;
      made.slices.push_back(own);
      made.tensors.push_back(index);
    }
    ++index;
  }
  return made;
}

} // namespace

std::vector<stream_fragment> cut_into_fragments(std::span<const slice> tensors, size_t count) {
  const size_t size = size_of(tensors);
  std::set<size_t> ends;
  for (size_t index = 1; index <= count; ++index)
    ends.insert(cut_near(tensors, size * index / count));
  ends.erase(0);
  std::vector<stream_fragment> fragments;
  fragments.reserve(ends.size());
  for (size_t first = 0; const size_t end : ends)
    fragments.push_back(fragment_between(tensors, std::exchange(first, end), end));
  return fragments;
}

float stream_settings::compensation(int64_t steps, int64_t delay) const {
  constexpr float dropped_max = 0.2F; // More would overshoot where a round goes all the way.
  if (keys.mix || steps == 0)
    return 1;
  const float dropped = (1 - mix()) * static_cast<float>(delay) / static_cast<float>(steps);
  return 1 / (1 - std::clamp(dropped, 0.0F, dropped_max));
}

void stream_settings::settle(std::span<const slice> tensors) {
  constexpr int64_t usual = 8;
  const int64_t wanted = keys.fragments.value_or(std::min(usual, local_steps.value_or(usual)));
  fragments = cut_into_fragments(tensors, static_cast<size_t>(wanted));
}

} // namespace starling
