#pragma once

#include <starling/actors/faults/fault_schedule.hpp>
#include <starling/actors/protocol/registrar.hpp>
#include <starling/runtime/node/hosting/directory.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

struct identity;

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
  std::shared_ptr<admission_desk> desk = std::make_shared<admission_desk>();
  bool has_founders = true; ///< The first nodes of open groups are started with the run.
  bool is_resuming = false;
  bool has_port = false; ///< Without founders: whether this node listens.
};

/// The servers, workers and peers of this process, each inside a fault injector if the plan has
/// faults for it. They are told to exit when this object goes.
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

  /// Ends an actor without a word to anyone.
  void remove(member who);

  caf::actor find(member who) const { return addresses_->find(who); }

  /// Gives each its first tick.
  void start() const;

  /// The servers, or the peers.
  void tell_owners(const caf::message& order) const;
  void halt_owners(const halt& order) const;
  void halt_workers(const ending& end) const;

  /// Tells the servers that are here.
  void report_gone(const worker_gone& notice) const;

private:
  /// Makes one incarnation of a member.
  using maker = std::function<std::unique_ptr<state_machine>(identity)>;

  maker peer_maker(device where) const;
  maker worker_maker(device where) const;
  caf::actor add(member who, std::shared_ptr<trainer> computer, const maker& make);
  void tell(role kind, const caf::message& order) const;

  caf::actor_system& system_;
  const plan& plan_;
  surroundings around_;
  std::shared_ptr<directory> addresses_;
  registrar_setup admission_;
  fault_schedules faults_;
  std::map<member, caf::actor> actors_;
};

} // namespace starling
