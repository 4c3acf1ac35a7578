#pragma once

#include <starling/actors/protocol/admission_desk.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/protocol/trainer.hpp>

// Servers, workers and peers are state machines: an input and the time go in, and effects come
// out. They have no thread, clock or mailbox, so a test can drive one by value. shell/actor.hpp
// runs one as a CAF actor.

namespace starling {

/// Comes at the start, and then at each `liveness_timing::tick`.
struct tick {};

/// Comes at a time that the state machine has asked for.
struct wake_up {};

/// Ends the member's part in the run. A server stops its workers; a worker or peer leaves.
struct halt {
  ending end;
  /// If so, a server's workers turn to another server, or wait for this one to resume.
  bool spares_workers = false;
};

/// Tells a server that a worker will never return, so that it need not wait to find out.
struct worker_gone {
  int rank = 0;
  std::string reason;
};

/// Has a server or a peer take a checkpoint out of turn.
struct checkpoint_now {};

struct lr_order {
  double lr = 0;
};

struct gossip_order {
  bool is_on = true;
};

/// All but a `packet` come from the member's own node.
using input = std::variant<packet, tick, wake_up, contribution, early_bucket, metrics_record,
                           saved_loop, deal_wish, halt, worker_gone, checkpoint_now, lr_order,
                           gossip_order, admission_order>;

/// To be carried out in this order.
struct effects {
  std::vector<packet> messages;
  std::vector<assignment> assignments; ///< For the member's trainer.
  std::vector<duration> wake_ups;      ///< The times at which the member wants a `wake_up`.
  std::optional<run_result> result;    ///< Once, at the end. A worker's has only its `end`.
};

class state_machine {
public:
  virtual ~state_machine() = default;
  virtual effects step(input next, duration now) = 0;
};

} // namespace starling
