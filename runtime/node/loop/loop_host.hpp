#pragma once

#include <thread>

#include <starling/runtime/node/hosting/options.hpp>
#include <starling/runtime/node/plan/init_weights.hpp>

namespace starling {

/// An application's place in a run. It hosts the node on a thread of its own, just as
/// `starling node` would, and leaves the training to whoever reads the mailbox.
class loop_host {
public:
  struct request {
    /// Under `starling run`, that decides on the file, the node, the folder and what is in it.
    host_options options;
    weights first; ///< In host memory.
    bool can_score = false;
    device model_device; ///< What `auto` stands for.
  };

  /// The application's model. Only the constructor uses it, on the caller's thread.
  struct local_model {
    std::vector<frozen_tensor> frozen;
    std::function<std::string()> describe; ///< Is called once model.init has been loaded.
  };

  /// What a loop must know of the run.
  struct terms {
    int64_t steps = 0;
    int64_t local_steps = 1;
    int trainers = 1;
    optimizer_role own_optimizer = optimizer_role::none;
    /// The share of a contribution's real buffers that goes into the shared ones.
    float buffer_momentum = 1;
    bool may_be_stale = false;
    /// Whether what it sends for a tensor can come from earlier gradients.
    bool has_memory = false;
    std::optional<int64_t> threads;
    std::filesystem::path out;
    bool is_supervised = false;
  };

  struct outcome {
    ending end;
    bool is_mistake = false; ///< In the file or the request, as a `config::error` is.
  };

  /// Returns once it has read the files. Any failure closes the mailbox, and is the outcome.
  loop_host(request given, const local_model& model);
  loop_host(const loop_host&) = delete;
  loop_host& operator=(const loop_host&) = delete;
  /// Interrupts a node that is still running, and does not wait for it.
  ~loop_host();

  loop_mailbox& mailbox() const;
  /// Once the mailbox has had anything, or is over.
  const terms& agreed() const;
  /// Once the mailbox is over.
  const outcome& result() const;

  /// The loop has ended. A server or peer that is here stays until the run has too.
  void retire() const;
  /// Ends all that is here.
  void stop(stop_request why) const;

private:
  struct state;

  std::shared_ptr<state> state_;
  std::thread host_;
};

} // namespace starling
