#pragma once

#include <starling/actors/worker.hpp>

namespace starling {

/// A worker's dealings with the servers: where its models come from, and where its gradients go.
class contact {
public:
  struct job {
    int64_t seq = 0;
    weights values;
    std::optional<tensor> momentum; ///< To go on from, in place of the worker's own.
  };

  /// `setup` must outlive it.
  explicit contact(worker_setup& setup) : setup_(setup) {}
  virtual ~contact() = default;

  /// Takes any message from a server of the run.
  virtual void hear(packet message) = 0;
  virtual void tick() = 0;

  /// The next gradient to compute, if there is one and the last has been dealt with.
  virtual std::optional<job> next_job() = 0;
  /// Whether the gradient of the last job is still wanted.
  virtual bool is_computing() const = 0;
  /// Numbers and sends it.
  virtual void submit(push result) = 0;

  /// How the run ends for this worker, if the servers have decided that by word or by silence.
  const std::optional<ending>& outcome() const { return outcome_; }

  void tell_all(const packet& message) {
    for (int rank = 0; rank < setup_.servers; ++rank)
      setup_.out.send(member::server(rank), message);
  }

protected:
  void fail(const std::string& reason) {
    outcome_ = {.status = run_status::failed,
                .reason = to_string(setup_.out.self()) + ": " + reason};
  }

  worker_setup& setup_;
  std::optional<ending> outcome_;
};

} // namespace starling
