#pragma once

#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/runtime/node/hosting/directory.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// Where actors find their checkpoints, if there are any.
struct checkpoint_source {
  /// A server's or peer's newest. It asks when it starts, and after a planned crash.
  std::function<std::optional<saved_state>(int server)> newest;
  /// As in `worker_setup`.
  std::function<std::optional<saved_state>(int worker, int64_t kept_seq)> recall;
  /// As in `server_setup`.
  std::function<std::optional<saved_state>(int64_t step)> newer;
};

/// What a real node and a simulation give their actors differently.
struct surroundings {
  std::shared_ptr<link> out;
  std::shared_ptr<observer> host;
  /// A number that is never 0 and never comes twice.
  std::function<uint64_t()> next_incarnation;
  checkpoint_source checkpoints;
  std::shared_ptr<accomplice> helper; ///< Of attackers, in a simulation.
  std::optional<loop_traits> loop;    ///< If the trainer here is an application's.
};

/// The servers, workers and peers of this process, each behind a gate if the plan has faults for
/// it. They are told to exit when this object goes.
class local_actors {
public:
  /// Each is entered in `addresses`. The plan must outlive them.
  local_actors(caf::actor_system& system, const plan& run, surroundings around,
               std::shared_ptr<directory> addresses);
  local_actors(const local_actors&) = delete;
  local_actors& operator=(const local_actors&) = delete;
  ~local_actors();

  void add_server(int rank, device where);
  /// A worker or a peer. Returns whom the trainer is to answer.
  caf::actor add_trainer(member who, device where, const std::shared_ptr<trainer>& computer);

  /// One that is here, or its gate.
  caf::actor find(member who) const { return addresses_->find(who); }

  /// Gives each its first tick.
  void start() const;

  /// The servers, or the peers.
  void tell_owners(const caf::message& order) const;
  void halt_owners(const halt& order) const { tell_owners(caf::make_message(order)); }
  void halt_workers(const ending& end) const;

  /// Waits, briefly, until gates have passed on what their actors have sent, such as a farewell.
  void flush_injectors() const;

  /// Tells the servers that are here.
  void report_gone(const worker_gone& notice) const;

private:
  using spawner = std::function<caf::actor(outlet, std::shared_ptr<trainer>)>;

  caf::actor add_worker(int rank, device where, const std::shared_ptr<trainer>& computer);
  caf::actor add_peer(int rank, device where, const std::shared_ptr<trainer>& computer);
  caf::actor add(member who, std::shared_ptr<trainer> computer, spawner spawn);

  caf::actor_system& system_;
  const plan& plan_;
  surroundings around_;
  std::shared_ptr<directory> addresses_;
  fault_schedules faults_;
  std::vector<caf::actor> injectors_;
  std::vector<server_actor> servers_;
  std::vector<worker_actor> workers_;
  std::vector<peer_actor> peers_;
};

} // namespace starling
