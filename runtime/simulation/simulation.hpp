#pragma once

#include <starling/runtime/node/hosting/local_actors.hpp>
#include <starling/runtime/simulation/adversary.hpp>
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

  /// A hash of every message that was delivered and its time, apart from the values of tensors.
  std::string trace() const { return trace_.digest(); }

private:
  void deliver(packet message);

  virtual_system& clock_;
  std::function<void(packet)> interceptor_;
  sha256 trace_;
  std::shared_ptr<directory> addresses_ = std::make_shared<directory>();
  std::shared_ptr<adversary> adversary_;
  std::shared_ptr<simulated_network> network_;
  local_actors actors_;
};

} // namespace starling
