#pragma once

#include <caf/actor.hpp>

#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/actors/faults/liar.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/actor.hpp>

namespace starling {

struct injector_setup {
  member self;
  std::shared_ptr<const fault_schedule> faults;
  attack_surface known;
  std::shared_ptr<accomplice> helper; ///< Only in a simulation.
  std::shared_ptr<trainer> computer;  ///< Not for a server.
  std::shared_ptr<link> out;
  std::shared_ptr<observer> host;
  liveness_timing timing;
  int lying_servers = 0;
  /// Spawns an incarnation of the actor, with the given link and trainer.
  std::function<caf::actor(std::shared_ptr<link>, std::shared_ptr<trainer>)> spawn_inner;
};

/// Spawns an actor that stands in front of a server, worker or peer, accepts what that accepts, and
/// makes its faults happen. Its messages in and out, its ticks and its trainer's work all pass
/// through the gate, so the actor itself knows nothing of faults, and one plan works on any clock.
/// It answers a `flush_atom`, which shows that it has passed on what it was given before.
caf::actor spawn_fault_injector(caf::actor_system& system, injector_setup setup);

} // namespace starling
