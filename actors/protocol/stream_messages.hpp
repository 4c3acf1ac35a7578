#pragma once

#include <starling/actors/protocol/envelope.hpp>

// What streaming adds to the messages of a step. A `model` or a `push` then has one fragment, and
// its `seq` is the round that is that fragment's turn.

namespace starling {

/// With a model.
struct stream_job {
  uint8_t fragment = 0;
  int64_t open_round = 0; ///< The server's.
  int64_t clock = 0;      ///< The most local steps that a worker has taken.
};

/// With a push: the work behind it, in local steps.
struct stream_effort {
  uint8_t fragment = 0;
  int64_t steps = 0;
  int64_t clock = 0;        ///< Where its worker is in the run.
  int64_t delay = 0;        ///< For how many the last one was under way.
  int64_t microseconds = 0; ///< Of computing.
  bool ends_run = false;    ///< It is the last of a loop that has come to its end.
};

/// Server to worker: another has pushed for this round, and would soon have to wait for you. Send
/// your fragment within so many microseconds, with the steps that you have by then.
struct fragment_call {
  static constexpr message_type type{"fragment_call", delivery::urgent};

  envelope head;
  int64_t round = 0;
  uint8_t fragment = 0;
  int64_t microseconds = 0;

  int lane() const { return fragment; }
};

} // namespace starling
