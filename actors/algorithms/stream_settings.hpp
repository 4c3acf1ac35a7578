#pragma once

#include <starling/actors/algorithms/aggregation/fragment_layout.hpp>
#include <starling/config/cluster.hpp>
#include <starling/kernels/layout.hpp>

namespace starling {

/// A part of the model that is exchanged by itself: whole rows of some neighbouring tensors.
struct stream_fragment {
  extent place;
  std::vector<slice> slices;
  std::vector<int64_t> tensors; ///< The index of each slice's tensor in the model.
};

/// Up to `count` fragments of about one size. The cuts spare a codec's chunks where they can.
std::vector<stream_fragment> cut_into_fragments(std::span<const slice> tensors, size_t count);

/// Streaming DiLoCo (Douillard et al., arXiv:2501.18512). Each round of the server is for one
/// fragment, in turn, and a step of the run has a round for each.
struct stream_settings {
  /// Under `auto` local steps, a worker that has taken so many waits for its fragment's turn.
  static constexpr int64_t auto_steps_max = 1000;

  config::streaming_table keys;
  std::optional<int64_t> local_steps;     ///< None if they are `auto`.
  std::vector<stream_fragment> fragments; ///< Once the model is known.
  /// If set, the run ends when its fastest worker has taken so many local steps.
  std::optional<int64_t> local_steps_in_all;

  void settle(std::span<const slice> tensors);

  int64_t count() const { return std::ssize(fragments); }
  /// The fragment whose turn that round is.
  size_t index_of(int64_t round) const { return static_cast<size_t>((round - 1) % count()); }

  /// The share of its own values that a worker keeps when a fragment comes back.
  float mix() const { return static_cast<float>(keys.mix.value_or(0.5)); }
  /// Mixing drops part of the steps that were taken during a `delay`. Unless the file gives `mix`,
  /// the next change is multiplied by this, which makes up for about half of them.
  float compensation(int64_t steps, int64_t delay) const;

  /// Under `auto` local steps: how many fragments a worker has under way. With three of eight, one
  /// goes up while another comes down, and a third covers the round trip.
  int64_t window() const { return (3 * count() + 7) / 8; }
};

} // namespace starling
