#pragma once

#include <deque>

#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/protocol/messages.hpp>

// Models that travel as changes. Each has a serial number, and names the one that it builds on. A
// server builds only on a model that the worker has acknowledged, and a worker takes only a change
// to the one that it holds. So whatever is lost, the two never disagree on what a number stands
// for. Under a lossy codec, what a worker's copy lacks is its own error feedback.

namespace starling {

/// A model as one worker has it.
struct model_copy {
  int64_t serial = 0; ///< 0 for none.
  tensor parameters;

  /// Brings this copy up to `message`, and puts the whole parameters into that. Returns false, and
  /// changes nothing, if it is not sound or does not build on this copy.
  bool follow(model& message, const compression& codecs, size_t size);
};

/// What a server knows of a worker's copy.
class copy_tracker {
public:
  const model_copy& acknowledged() const { return acknowledged_; }

  /// If so, another model would build on the same copy, and be of no use to a worker that has
  /// taken the last.
  bool is_waiting() const { return is_waiting_; }
  void stop_waiting() { is_waiting_ = false; }

  void offer(model_copy next);
  void acknowledge(int64_t serial);

private:
  model_copy acknowledged_;
  std::deque<model_copy> offered_;
  bool is_waiting_ = false;
};

/// Turns a server's models into changes.
class change_maker {
public:
  explicit change_maker(shared_codec lossy) : lossy_(std::move(lossy)) {}

  /// Numbers `message`, and leaves only the change from `base` in it, unless that is no smaller.
  /// Returns the copy that the worker will have.
  model_copy shrink(model& message, const model_copy& base);

private:
  struct change {
    tensor from;
    tensor to;
    tensor payload; ///< Empty if the whole model is to be sent.
    tensor result;
  };

  change work_out(const tensor& from, const tensor& to) const;

  shared_codec lossy_;
  change last_; ///< Workers in step all get the same one, and then share their copy.
  int64_t serial_ = 0;
};

} // namespace starling
