#pragma once

#include <starling/runtime/node/hosting/local_actors.hpp>
#include <starling/runtime/simulation/adversary.hpp>
#include <starling/runtime/simulation/churn.hpp>
#include <starling/runtime/simulation/network.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>

namespace starling {

/// A whole cluster in virtual time: the real actors, kernels and gradients, on one thread. The same
/// plan gives the same run, bit for bit.
class simulation {
public:
  /// Nothing happens until `clock` is stepped. Messages that have crossed the network go to the
  /// `interceptor`, if there is one, who may `hand_over` each.
  simulation(virtual_system& clock, const plan& run, std::shared_ptr<observer> host,
             checkpoint_source checkpoints, std::function<void(packet)> interceptor = {});

  void hand_over(packet message) const { addresses_->carry(std::move(message)); }

  const local_actors& actors() const { return actors_; }
  const simulated_network& network() const { return *network_; }

  /// How many machines have joined in the place of others.
  int64_t joins() const { return churn_.joins(); }

  /// A hash of every message that was delivered and its time, apart from the values of tensors.
  std::string trace() const { return trace_.digest(); }

private:
  void deliver(packet message);
  caf::actor add_trainer(member who, const config::simulated_machine& machine);
  void replace(const config::node& gone, const config::node& next, bool is_sudden);

  virtual_system& clock_;
  std::function<void(packet)> interceptor_;
  sha256 trace_;
  std::shared_ptr<directory> addresses_ = std::make_shared<directory>();
  std::shared_ptr<adversary> adversary_;
  std::shared_ptr<simulated_network> network_;
  std::shared_ptr<admission_desk> desk_ = std::make_shared<admission_desk>();
  local_actors actors_;
  placement where_; ///< All workers share one module, on the device of the first server's node.
  std::shared_ptr<learner> model_;
  uint64_t seed_;
  churn churn_;
};

} // namespace starling
