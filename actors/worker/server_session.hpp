#pragma once

#include <utility>

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/actors/worker/ledger.hpp>
#include <starling/actors/worker/worker.hpp>

namespace starling {

/// A gradient for a worker to compute.
struct job {
  receipt known;
  int64_t version = 0;
  int64_t turn = 0; ///< As in a model.
  weights values;
  std::optional<tensor> momentum; ///< To go on from, in place of the worker's own.
  std::vector<uint32_t> mask;
  bool wants_score = false;
  std::optional<loop_brief> brief;
  std::optional<batch_share> share;
  after_exchange exchanged;
  stream_job stream;
};

/// A worker's dealings with the servers: where its models come from, and where its gradients go.
class server_session {
public:
  /// The references must outlive it.
  server_session(const worker_setup& setup, communicator& comm)
      : setup_(setup), comm_(comm), codecs_(setup.compressed, setup.sizes.parameters) {}
  virtual ~server_session() = default;

  virtual void note(const view_change& change) = 0;
  virtual void hear(packet& message) = 0;
  virtual void tick() = 0;

  /// The next gradient to compute, if there is one and the last has been dealt with.
  virtual std::optional<job> next_job() = 0;
  /// Whether the gradient of the last job is still wanted.
  virtual bool is_computing() const = 0;
  /// The `seq` of the last job from the present primary, or 0. Servers that may lie have none.
  virtual int64_t round() const { return 0; }
  /// Numbers that gradient, and sends it.
  virtual void submit(push result) = 0;

  /// How the run ends for this worker, if the servers have decided that by word or by silence.
  const std::optional<ending>& decision() const { return decision_; }

  /// Whether the servers have taken a checkpoint since the last call.
  bool take_checkpoint_notice() { return std::exchange(has_checkpoint_notice_, false); }

protected:
  void fail(const std::string& reason) {
    decision_ = {.status = run_status::failed, .reason = to_string(comm_.self()) + ": " + reason};
  }

  bool can_score() const { return setup_.loop && setup_.loop->can_score; }

  void note_checkpoint(int64_t step) {
    has_checkpoint_notice_ |= step > checkpoint_step_;
    checkpoint_step_ = std::max(checkpoint_step_, step);
  }

  const worker_setup& setup_;
  communicator& comm_;
  compression codecs_;
  int64_t checkpoint_step_ = 0; ///< Starts again when the run goes back.
  bool has_checkpoint_notice_ = false;
  std::optional<ending> decision_;
};

} // namespace starling
