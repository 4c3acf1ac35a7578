#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>

#include <starling/cluster.hpp>

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace starling {

/// A training loop's place in a run, as a worker or a gossip peer. Use it from one thread.
class participant {
public:
  participant(participant&&) noexcept;
  participant& operator=(participant&&) = delete;
  /// Does as `close`, and throws nothing. Under an exception, it leaves at once with all its node.
  ~participant();

  /// Both are fixed by the file.
  int rank() const;
  int world_size() const;

  /// False once the run has finished. The model then holds its result.
  bool running() const;
  /// Where the run is, and where this worker is in its data. Both go on after a restart.
  int64_t steps() const;
  int64_t batches() const;

  /// Takes the place of the optimizer's step() and zero_grad(): sends the gradients, and loads the
  /// new parameters. With `examples`, gradients weigh by it. Returns `running`, or throws
  /// `run_error`.
  bool step(double loss = std::numeric_limits<double>::quiet_NaN(), int64_t examples = 0);

  /// Adds a line to the run's metrics.jsonl.
  void log(const std::map<std::string, double>& metrics) const;

  /// Leaves the run. If the node has a server or a peer, it waits until the run is over.
  void close();

private:
  class state;

  explicit participant(std::unique_ptr<state> own);
  friend participant join(const cluster_source&, torch::nn::Module&, std::optional<std::string>);

  std::unique_ptr<state> state_;
};

/// Runs one node of a cluster whose model is `external`, by default that at the launcher's rank. It
/// returns once training can begin, with the run's values in `model`, which must outlive the
/// result. Throws `setup_error` or `run_error`.
participant join(const cluster_source& cluster, torch::nn::Module& model,
                 std::optional<std::string> node = {});

} // namespace starling
