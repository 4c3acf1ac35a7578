#pragma once

#include <starling/actors/protocol/event.hpp>
#include <starling/actors/protocol/merged_model.hpp>
#include <starling/actors/protocol/status.hpp>
#include <starling/actors/protocol/view.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/config/text.hpp>

namespace starling {

struct push_record {
  int server = 0;
  int worker = 0;
  int64_t seq = 0;
  int64_t staleness = 0;
  outcome result = outcome::accepted;
};

struct ending {
  run_status status = run_status::finished;
  std::string reason;        ///< For a failure: the cause, the place and the fix.
  bool has_quit = false;     ///< As in a `leave`.
  bool has_diverged = false; ///< The failure is that training has diverged.

  std::string reason_or_status() const {
    return reason.empty() ? std::string(name_of(status)) : reason;
  }
};

/// The reason comes from another machine, so it is made fit to print.
inline ending ending_of(const stop& order) {
  return {.status = order.status, .reason = config::printable(order.reason, 1000)};
}

/// All that a server or a peer knows at the end of a run.
struct run_result {
  ending end;
  int server = 0;
  bool is_spare = false; ///< Another server has ended the run, and has the result.
  bool is_backup = false;
  weights final_model;
  int64_t steps = 0;
  int64_t examples = 0;
  uint64_t bytes_up = 0;
  uint64_t bytes_down = 0;
  std::optional<int64_t> staleness_bound;
  std::vector<worker_record> records; ///< By rank, as is `states`.
  std::vector<presence> states;
  std::vector<presence> server_states;
  /// Where servers may lie: the furthest that the model of each was from a merged one, as a share
  /// of its norm.
  std::vector<std::optional<double>> drifts;
  /// By rank: all that a collecting peer has, and else a peer's own. `states` are then the peers'.
  std::map<int, peer_report> peers;
  std::optional<merged_model> merged; ///< Those, as the host has put them together.

  /// False if the actor was not there to report.
  bool is_known() const { return !records.empty() || !peers.empty(); }
  bool is_of_few_peers() const { return !peers.empty() && 2 * peers.size() <= states.size(); }
};

/// How actors report to whatever hosts them. It is called from their handlers, so it must not wait.
class observer {
public:
  virtual ~observer() = default;

  virtual void happened(event news) = 0;
  virtual void judged(const push_record& record) = 0;
  /// The snapshot may be kept. Returns whether a checkpoint is due.
  virtual bool stepped(const update_record& update, const weights& snapshot) = 0;
  /// A collecting peer has the peers' models for a measurement, since so long `ago`.
  virtual void models_merged(merged_model result, duration ago) = 0;
  /// An application has measured something. A note from another node has been checked for size.
  virtual void metrics_logged(member who, metrics_record content) = 0;
  /// Adds the host's own account of the run, such as its time, to a state that is being saved.
  virtual void stamp(int server, saved_state& state) = 0;
  /// A backup has taken over the primary's state, or a peer its neighbours'. Returns whether a
  /// checkpoint is due.
  virtual bool copied(int server, const saved_state& state) = 0;
  /// Also comes before the end of an actor that could be resumed.
  virtual void checkpointed(member who, saved_state state) = 0;
  virtual void concluded(run_result result) = 0;
  virtual void worker_ended(member worker, ending end) = 0;

  /// How a run ends that has come to its end after so many steps. The host knows its losses.
  virtual ending judge_end(int64_t /*steps*/) const { return {}; }

  /// If so, servers and peers give a report at each tick.
  virtual bool is_watched() const { return false; }
  virtual void reported(const status_report& /*report*/) {}
};

} // namespace starling
