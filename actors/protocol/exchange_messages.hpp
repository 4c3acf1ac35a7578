#pragma once

#include <optional>
#include <vector>

#include <starling/actors/protocol/envelope.hpp>
#include <starling/kernels/saved_state.hpp>

// The messages of a round whose gradients travel in fragments: see fragment_exchange.hpp.

namespace starling {

/// A server counts its attempts up from a multiple of this, which it draws.
constexpr int64_t attempts_of_server = int64_t{1} << 36U;

/// From the primary: who does what in one attempt at a round's aggregate. Each list is in order.
struct exchange_plan {
  static constexpr message_type type{"exchange_plan", delivery::newest};

  envelope head;
  int64_t attempt = 0;   ///< No other attempt of any server has this number.
  int64_t committed = 0; ///< The last attempt that has become a step.
  int64_t round = 0;
  int64_t size = 0; ///< Of a gradient.
  std::vector<member> senders;
  std::vector<member> owners;
  std::vector<int64_t>
      share_ends; ///< Where each owner's share ends, up to `fragment_layout::share_scale`.
  std::vector<member> receivers; ///< Only this list may grow within an attempt.
};

/// A sender's values for one owner in one bucket, or that owner's mean of them for a receiver.
struct fragment {
  static constexpr message_type type{"fragment", delivery::newest};

  envelope head;
  int64_t attempt = 0;
  uint8_t bucket = 0;
  bool is_mean = false;
  int64_t examples = 0;
  tensor payload; ///< Empty if there is no gradient.

  int lane() const { return 2 * bucket + (is_mean ? 1 : 0); }
};

/// To the primary: how an attempt stands at one member.
struct exchange_report {
  static constexpr message_type type{"exchange_report", delivery::newest};
  enum class state : uint8_t {
    complete, ///< It has the whole aggregate.
    unsound,  ///< Some owner had no finite mean.
    spoilt,   ///< What it has sent is not its gradient after all.
    cut_off,  ///< It does not hear those that are `unreachable`.
  };

  envelope head;
  int64_t attempt = 0;
  state what = state::complete;
  std::vector<member> unreachable;
  /// From an owner: for each owner, the microseconds from its first part to its last, or 0.
  std::vector<int64_t> spans;

  int lane() const { return static_cast<int>(what); }
};

/// Under a robust rule, from the primary to the owners: the rows that count in an attempt.
struct slice_order {
  static constexpr message_type type{"slice_order", delivery::newest};

  envelope head;
  int64_t attempt = 0;
  int64_t round = 0;
  std::vector<member> rows;
  int faulty = 0;
  std::vector<double> known; ///< As for `robust_aggregation::combine_slices`.
};

/// From one of those owners: all that it has to say about its slices of that attempt's gradients.
struct slice_report {
  static constexpr message_type type{"slice_report", delivery::newest};

  envelope head;
  int64_t attempt = 0;
  std::vector<member> finite; ///< The senders whose whole slice has come, and is so…
  std::vector<member> spoilt; ///< …or is not.
  int64_t known = -1;         ///< How many distances it had when it last ran the rule.
  bool is_done = false;
  std::vector<double> squares; ///< As in a `slice_result`.
};

/// In a job, in place of the values: the last round's aggregate is the one that the worker has.
struct staged_step {
  int64_t attempt = 0;
  double lr = 0; ///< These two are for a step like the server's.
  tensor settings;
};

/// What a job has for a worker that puts aggregates together.
struct after_exchange {
  std::optional<staged_step> staged;
  saved_state optimizer; ///< Beside the server's whole model, so that it can then step alike.
};

} // namespace starling
