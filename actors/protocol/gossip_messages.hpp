#pragma once

#include <array>

#include <starling/actors/protocol/envelope.hpp>
#include <starling/kernels/weights.hpp>

// What peers say to each other, beside `stop` and `leave`. As between a server and its workers,
// nothing large is resent on a timer: a small question travels behind it, and the answer decides.

namespace starling {

/// To a neighbour: I am alive, and this is how things stand between us.
struct beacon {
  /// A peer has `retired` if its application's loop has ended early. It then only awaits the
  /// result.
  enum class stage : uint8_t { waiting, training, done, retired };

  envelope head;
  int64_t number = 0; ///< Rises, so that an old one is known as such.
  uint64_t knows = 0; ///< The receiver's incarnation, of which all the rest speaks.
  stage phase = stage::waiting;
  int64_t ready = 0;         ///< All peers within so many hops are there.
  int64_t anchor = 0;        ///< A step that the receiver should be at, at least.
  int64_t sent = 0;          ///< The last transfer to it.
  bool is_late = false;      ///< The sender was training already when it met the receiver.
  int64_t model_request = 0; ///< Rises with each request for a model to copy. 0 is none.
  bool is_mending = false;   ///< A peer has been lost, somewhere.
  bool is_bridge = false; ///< The receiver is the sender's next live rank, and is to mix with it.
  int64_t step = 0;
  exact_double age{0}; ///< Of the sender's model, as in model_age.hpp.
};

/// The most transfers to one neighbour that a run may have under way.
constexpr int64_t transfers_open_max = 16;

/// Values for a neighbour, which takes each once and in order.
struct transfer {
  enum class content : uint8_t {
    share,       ///< Of a model, or a change to one. Without values, only the step counts.
    gradient,    ///< Under `learn`.
    public_copy, ///< Under `choco`: all of it, in place of a change.
    seed,        ///< The model for a peer that is late or has fallen behind.
  };

  envelope head;
  uint64_t receiver = 0; ///< Its incarnation.
  int64_t seq = 0;
  int64_t oldest = 0; ///< Any before this one have been given up.
  content what = content::share;
  int64_t step = 0;
  int64_t tag = 0; ///< Its invitation, its exchange within a step, or for a seed the run's time.
  exact_double weight; ///< Of a push-sum share. In a seed, a learning rate that was set by hand.
  tensor values;
  tensor counts;       ///< Under `adpsgd`: the steps of each peer, as far as the sender knows.
  exact_double age{0}; ///< Of the sender's model.
};

/// Both ends of the transfers between two peers: what has arrived, and a question about the same.
struct transfer_ack {
  envelope head;
  uint64_t receiver = 0;
  int64_t received = 0;
  int64_t consumed = 0;
  int64_t answers = 0; ///< The last question heard.
  int64_t asks = 0;    ///< The last question asked.
};

/// The small talk of `adpsgd`. Each is about the inviter's exchange `id`.
struct invitation {
  enum class word : uint8_t {
    invite,
    busy,    ///< To the inviter: not now.
    recall,  ///< To the inviter, behind a snapshot: is a transfer coming?
    dropped, ///< Its answer, behind any transfer: no more is.
  };

  envelope head;
  word says = word::invite;
  int64_t id = 0;
};

/// The answer to an invitation. With `id` 0, it has only the counts.
struct snapshot {
  envelope head;
  int64_t id = 0;
  tensor values;
  tensor counts;
  exact_double age{0}; ///< Of the sender's model.
};

/// What a peer has done so far.
struct peer_counters {
  int64_t steps = 0; ///< Gradients applied.
  int64_t examples = 0;
  int64_t exchanges = 0; ///< Models or shares of neighbours that it has mixed in or copied.
  int64_t missed = 0;    ///< Those that it has had to do without.
  int64_t duplicate = 0;
  int64_t non_finite = 0;
  int64_t malformed = 0;
  int64_t bytes = 0;
  int64_t liveness_bytes = 0;
};

/// In the order in which they are sent and saved.
inline constexpr std::array counter_fields{
    &peer_counters::steps,     &peer_counters::examples,  &peer_counters::exchanges,
    &peer_counters::missed,    &peer_counters::duplicate, &peer_counters::non_finite,
    &peer_counters::malformed, &peer_counters::bytes,     &peer_counters::liveness_bytes};

/// To the collector, the lowest rank that answers: my model, for a measurement or the result.
struct peer_report {
  static constexpr int64_t final_mark = INT64_MAX;

  envelope head;
  int64_t mark = 0; ///< The step of the measurement.
  int64_t step = 0; ///< Where the run is, as far as the peer knows.
  weights values;
  exact_double weight; ///< Push-sum's.
  exact_double loss;   ///< The mean since its last report.
  peer_counters counters;
  bool has_retired = false;
  bool is_interrupted = false; ///< The report is final because the peer has been told to stop.
  bool had_gossip_off = false; ///< At any time, by the file or an order.
  exact_double age{0};
  exact_double buffers_age{0};
};

/// Between a collector and any peer: are you there, and have you got my report?
struct roll_call {
  envelope head;
  bool is_answer = false;
  int64_t asks = 0;            ///< The mark of that report, or 0.
  int64_t has = 0;             ///< In an answer: the newest mark that has arrived.
  bool is_interrupted = false; ///< The sender has been told to stop.
};

} // namespace starling
