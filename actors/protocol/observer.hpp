#pragma once

#include <starling/actors/protocol/event.hpp>
#include <starling/actors/protocol/records.hpp>
#include <starling/actors/protocol/status.hpp>

namespace starling {

/// How servers, workers and peers report to the node that hosts them. It is called from their
/// handlers, so it must not wait.
class observer {
public:
  virtual ~observer() = default;

  virtual void happened(event news) = 0;
  virtual void judged(const push_record& record) = 0;

  /// The host may keep the snapshot. Returns whether a checkpoint is due.
  virtual bool stepped(const update_record& update, const weights& snapshot) = 0;

  /// A collecting peer has had the peers' models for a measurement since so long `ago`.
  virtual void models_merged(merged_model result, duration ago) = 0;

  /// An application has measured something. A record from another node has been checked for size.
  virtual void metrics_logged(member who, metrics_record content) = 0;

  /// Adds the host's own account of the run, such as its time, to a state that is being saved.
  virtual void stamp(int rank, saved_state& state) = 0;

  /// A backup has taken over the primary's state, or a peer its neighbours'. Returns whether a
  /// checkpoint is due.
  virtual bool copied(int rank, const saved_state& state) = 0;

  /// Also comes before the end of a member that could be resumed.
  virtual void checkpointed(member who, saved_state state) = 0;

  /// It has taken a server so long to fetch a replica's state, as it must for each checkpoint.
  virtual void state_fetched(duration /*took*/) {}

  virtual void concluded(run_result result) = 0;
  virtual void worker_ended(member worker, ending end) = 0;

  /// How a run ends that has taken all its steps. The host knows its losses, so it can tell whether
  /// the run has diverged.
  virtual ending judge_end(int64_t /*steps*/) const { return {}; }

  /// If so, servers and peers report their status at each tick.
  virtual bool is_watched() const { return false; }
  virtual void reported(const status_report& /*report*/) {}
};

} // namespace starling
