#pragma once

#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/actors/faults/liar.hpp>
#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/actors/protocol/state_machine.hpp>

namespace starling {

struct injector_setup {
  member self;
  std::shared_ptr<const fault_schedule> faults;
  attack_surface known;
  std::shared_ptr<accomplice> helper; ///< Only in a simulation.
  std::shared_ptr<observer> host;
  liveness_timing timing;
  int lying_servers = 0;
  /// Makes the next incarnation of the member.
  std::function<std::unique_ptr<state_machine>()> make_member;
};

/// Wraps a server, worker or peer, and makes its planned faults happen. All the member's inputs and
/// effects pass through the injector. So the member knows nothing of faults, and one plan works on
/// any clock.
std::unique_ptr<state_machine> make_fault_injector(injector_setup setup);

} // namespace starling
