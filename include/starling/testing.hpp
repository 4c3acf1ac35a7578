#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include <starling/cluster.hpp>
#include <starling/control.hpp>

// A fixture for any test framework, or none.

namespace starling::testing {

using std::chrono::nanoseconds;

struct gradient_request {
  int rank = 0;
  int64_t batch = 0; ///< The position in this worker's data, from 0.
  std::span<const float> parameters;
};

/// Stands in for the model and the data of every worker or peer.
using trainer_script = std::function<std::vector<float>(const gradient_request&)>;

struct message {
  std::string type; ///< Such as "push" or "model".
  std::string from; ///< Such as "worker-1".
  std::string to;
  /// The gradient of a push or the parameters of a model, if they are not compressed.
  std::vector<float> values;
};

/// The real actors of a cluster file, with its [[fault]] and [simulation] tables, on one thread and
/// a virtual clock. Nothing happens but in these calls, and the same calls give the same run. It
/// writes no files.
class cluster {
public:
  /// The file has no [model] or [data]: the model is `start`. `settings` are as for --set. Throws
  /// `setup_error`. Whatever the script throws comes out of the call that has run it.
  cluster(std::string_view toml, std::vector<float> start, trainer_script script,
          const std::vector<std::string>& settings = {});
  cluster(const cluster&) = delete;
  cluster& operator=(const cluster&) = delete;
  ~cluster();

  // -- Message by message -------------------------------------------------------------------------

  /// Lets time pass until a message is about to arrive, and shows it. With a `type`, all others
  /// before it are delivered. Nothing if the run is over, or none comes within `limit`.
  std::optional<message> next(std::string_view type = {},
                              nanoseconds limit = std::chrono::hours(1));

  // Each is for the message that `next` has shown.
  /// Its receiver handles it.
  void deliver();
  void drop();
  /// It is delivered, and is the next again.
  void repeat();
  /// It arrives so much later.
  void delay(nanoseconds pause);

  // -- In bulk ------------------------------------------------------------------------------------

  void pass(nanoseconds time);
  /// Throws `run_error` if the run is not over within `limit`.
  run_end finish(nanoseconds limit = std::chrono::hours(24));

  /// To a server or a peer, by name.
  void tell(std::string_view actor, set_learning_rate order);
  void tell(std::string_view actor, set_gossip order);

  // -- What has happened --------------------------------------------------------------------------

  nanoseconds now() const;
  int64_t steps() const;
  /// Those of a server or a peer after its last step. Without a name, the run's result or, until
  /// there is one, those of the last step of any.
  std::vector<float> parameters(std::string_view actor = {}) const;
  const std::vector<run_event>& events() const;
  /// Once the run is over: what summary.json would hold.
  std::string summary() const;

private:
  class state;

  std::unique_ptr<state> state_;
};

} // namespace starling::testing
