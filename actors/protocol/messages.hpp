#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include <starling/actors/protocol/gossip_messages.hpp>
#include <starling/actors/protocol/loop_messages.hpp>
#include <starling/kernels/saved_state.hpp>
#include <starling/kernels/weights.hpp>

// The protocol. Every message is one-way, and safe to lose, repeat or reorder.
//
// A step is `model`, `push`, `verdict`. Nothing large is ever resent on a timer, since a slow link
// looks just like a lossy one. A worker that has waited a while sends a small `pull`, which travels
// behind its push, and the `verdict` that answers it travels behind the model. So each side learns
// what really went missing.

namespace starling {

/// Server to worker: compute a gradient at these weights.
struct model {
  envelope head;
  /// What the push must carry; it also picks the batch. The server counts it up from 1 for each
  /// worker, so a worker that restarts goes on where it was, and repeats no number.
  int64_t seq = 0;
  int64_t version = 0;
  weights values; ///< With a `base`, the parameters are only an encoded change.
  /// The momentum that this worker last sent, if it may have lost its own. Otherwise empty.
  tensor worker_momentum;
  /// The server takes it that the worker has its own. One that has just restarted does not.
  bool continues = false;
  /// In place of `seq`, this picks the batch if it is not 0: a sampled worker skips rounds.
  int64_t turn = 0;
  int64_t kept_seq = 0;     ///< As in a verdict.
  int64_t checkpoint = 0;   ///< As in a heartbeat.
  int64_t serial = 0;       ///< Not 0 if the worker is to hold on to this model, and say so.
  int64_t base = 0;         ///< The serial number of the model that this one changes, if any.
  tensor mask;              ///< The weights at which the worker is to drop its momentum, if any.
  int64_t mask_step = 0;    ///< The last step that added to it.
  bool wants_score = false; ///< The application is to evaluate these weights.
};

/// Worker to server: the gradient.
struct push {
  envelope head;
  uint64_t server_incarnation = 0; ///< These three repeat what came with the model.
  int64_t seq = 0;
  int64_t version = 0;
  tensor gradient; ///< As the run's codec encodes it.
  buffer_set buffers;
  int64_t examples = 0;
  exact_double loss;
  int64_t held = 0; ///< The serial number of the model that the worker holds.
  tensor settings;  ///< From an application's loop: see optimizer/recipe.hpp.
};

enum class outcome : uint8_t {
  accepted,
  stale,
  future,
  duplicate,
  non_finite,
  malformed,
  missing, ///< No rejection: the push that a pull asks after has not arrived.
};

inline constexpr std::array rejections{outcome::stale, outcome::future, outcome::duplicate,
                                       outcome::non_finite, outcome::malformed};

std::string_view name_of(outcome result);

/// Server to worker: what became of push `seq`. Backup to primary: replica `seq` is not on its way.
struct verdict {
  envelope head;
  int64_t seq = 0;
  outcome result = outcome::accepted;
  int64_t model_seq = 0; ///< Of the last model sent before this message, or of a backup's own.
  int64_t kept_seq = 0;  ///< The worker's last push that is in the model, or waits there to be.
};

/// Worker to server: I am here and waiting. What became of push `seq`? A primary asks likewise
/// after a replica.
struct pull {
  envelope head;
  int64_t seq = 0;
  bool lacks_model = false; ///< Asks for the model again.
  int64_t held = 0;         ///< As in a push.
};

/// Any way: I am alive.
struct heartbeat {
  envelope head;
  int64_t version = 0;    ///< From a server: that of its model.
  bool is_served = false; ///< From a worker: it has lately heard from the primary.
  /// From a server: the step of the last that it has taken. Workers follow each with their own.
  int64_t checkpoint = 0;
  bool can_score = false; ///< From a worker: its application can evaluate a model.
};

enum class run_status : uint8_t { finished, failed, interrupted };

std::string_view name_of(run_status status);

/// From a server or a collecting peer: the run is over.
struct stop {
  envelope head;
  run_status status = run_status::finished;
  std::string reason;
};

/// To a server or a neighbour: I am going. It also acknowledges a stop.
struct leave {
  envelope head;
  run_status status = run_status::finished; ///< A worker that has failed counts as lost…
  std::string reason;
  bool has_quit = false; ///< …unless it is the application that has ended its loop.
};

/// Primary to backup: all that it would put in a checkpoint.
struct replica {
  envelope head;
  int64_t seq = 0;
  saved_state state;
};

/// Server to server, where they may lie: my model after this step, or my aggregate for it.
struct share {
  enum class content : uint8_t { model, gradient };

  envelope head;
  content what = content::model;
  int64_t step = 0;
  int64_t examples = 0;
  weights values; ///< Empty for an aggregate that was lost to non-finite gradients.
};

/// Any message. The position in this list is its type on the wire.
using packet = std::variant<model, push, verdict, pull, heartbeat, stop, leave, replica, share,
                            beacon, transfer, transfer_ack, invitation, snapshot, peer_report,
                            roll_call, state_request, state_reply, user_metrics>;

/// Such as "push".
std::string_view type_name(const packet& message);

const envelope& head_of(const packet& message);

/// Whether it is of a type that has any.
bool has_tensors(const packet& message);

/// Whether a link may deliver `message` before earlier ones. All others keep their order.
bool overtakes(const packet& message);

/// Calls `visit` with each tensor in `message`, which may be const.
template <class Packet, class Visitor>
void for_each_tensor(Packet& message, Visitor visit) {
  const auto visit_all = [&](auto& values, auto& buffers) {
    visit(values);
    visit(buffers.reals);
    visit(buffers.integers);
  };
  if (auto* down = std::get_if<model>(&message)) {
    visit_all(down->values.parameters, down->values.buffers);
    visit(down->worker_momentum);
    visit(down->mask);
  }
  if (auto* up = std::get_if<push>(&message)) {
    visit_all(up->gradient, up->buffers);
    visit(up->settings);
  }
  if (auto* handed = std::get_if<state_reply>(&message))
    visit_all(handed->values.parameters, handed->values.buffers);
  if (auto* across = std::get_if<share>(&message))
    visit_all(across->values.parameters, across->values.buffers);
  const auto visit_gossip = [&](auto* typed) {
    if (typed == nullptr)
      return;
    visit(typed->values);
    visit(typed->counts);
  };
  visit_gossip(std::get_if<transfer>(&message));
  visit_gossip(std::get_if<snapshot>(&message));
  if (auto* account = std::get_if<peer_report>(&message))
    visit_all(account->values.parameters, account->values.buffers);
  if (auto* copy = std::get_if<replica>(&message))
    for (auto& [name, values] : copy->state.tensors())
      visit(values);
}

} // namespace starling
