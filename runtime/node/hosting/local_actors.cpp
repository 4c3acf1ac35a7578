#include <caf/actor_system.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <starling/actors/faults/fault_injector.hpp>
#include <starling/actors/peer/peer.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/worker/worker.hpp>
#include <starling/runtime/node/hosting/local_actors.hpp>

namespace starling {
namespace {

weights first_model(const plan& run, const std::optional<loop_traits>& loop, bool is_resumed,
                    device where) {
  weights start;
  if (!run.external)
    start = make_learner(run.task)->initial_weights();
  else if (run.gossip)
    start = loop.value().first;
  else if (is_resumed || run.cluster.model.init.empty())
    start = zeros_like(sizes_of(run.tensors));
  else
    start = run.read_init();
  start.parameters = start.parameters.to(where);
  return start;
}

std::optional<application_run> application_of(const plan& run) {
  if (!run.external)
    return std::nullopt;
  return application_run{.has_first_values = !run.cluster.model.init.empty(),
                         .score_every = run.eval_every};
}

} // namespace

local_actors::local_actors(caf::actor_system& system, const plan& run, surroundings around,
                           std::shared_ptr<directory> addresses)
    : system_(system),
      plan_(run),
      around_(std::move(around)),
      addresses_(std::move(addresses)),
      faults_(run.faults) {}

local_actors::~local_actors() {
  for (const auto& server : servers_)
    caf::anon_send_exit(server, caf::exit_reason::user_shutdown);
  for (const auto& worker : workers_)
    caf::anon_send_exit(worker, caf::exit_reason::user_shutdown);
  for (const auto& peer : peers_)
    caf::anon_send_exit(peer, caf::exit_reason::user_shutdown);
}

void local_actors::add_server(int rank, device where) {
  servers_.push_back(caf::actor_cast<server_actor>(
      add(member::server(rank), nullptr,
          [&system = system_, &run = plan_, around = around_, rank, where](
              outlet out, const std::shared_ptr<trainer>& /*none*/) {
            auto saved = around.checkpoints.newest(rank);
            return caf::actor_cast<caf::actor>(spawn_server(
                system, {.out = std::move(out),
                         .host = around.host,
                         .training = run.training,
                         .start = first_model(run, around.loop, saved.has_value(), where),
                         .min_workers = run.cluster.protocol.min_workers,
                         .timing = liveness_timing::of(run.cluster.network),
                         .resume_from = std::move(saved),
                         .servers = run.cluster.servers(),
                         .replication = run.cluster.replication,
                         .application = application_of(run),
                         .newer_checkpoint = around.checkpoints.newer}));
          })));
}

caf::actor local_actors::add_trainer(member who, device where,
                                     const std::shared_ptr<trainer>& computer) {
  if (who.kind == role::peer)
    return caf::actor_cast<caf::actor>(
        peers_.emplace_back(caf::actor_cast<peer_actor>(add_peer(who.rank, where, computer))));
  return caf::actor_cast<caf::actor>(
      workers_.emplace_back(caf::actor_cast<worker_actor>(add_worker(who.rank, where, computer))));
}

caf::actor local_actors::add_peer(int rank, device where,
                                  const std::shared_ptr<trainer>& computer) {
  return add(member::peer(rank), computer,
             [&system = system_, &run = plan_, around = around_, rank, where](
                 outlet out, std::shared_ptr<trainer> way) {
               return caf::actor_cast<caf::actor>(spawn_peer(
                   system, {.out = std::move(out),
                            .host = around.host,
                            .computer = std::move(way),
                            .gossip = run.gossip,
                            .training = run.training,
                            .filter = run.cluster.worker,
                            .start = first_model(run, around.loop, false, where),
                            .timing = liveness_timing::of(run.cluster.network),
                            .eval_every = run.eval_every,
                            .resume_from = around.checkpoints.newest(rank),
                            .loop = around.loop,
                            .copies_first_values = run.external && run.first_values.empty()}));
             });
}

caf::actor local_actors::add_worker(int rank, device where,
                                    const std::shared_ptr<trainer>& computer) {
  decltype(worker_setup::recall) recall;
  if (plan_.cluster.workers_keep_state())
    recall = std::bind_front(around_.checkpoints.recall, rank);
  return add(member::worker(rank), computer,
             [&system = system_, &run = plan_, host = around_.host, loop = around_.loop, where,
              recall](outlet out, std::shared_ptr<trainer> way) {
               return caf::actor_cast<caf::actor>(
                   spawn_worker(system, {.out = std::move(out),
                                         .host = host,
                                         .computer = std::move(way),
                                         .sizes = sizes_of(run.tensors),
                                         .filter = run.cluster.worker,
                                         .timing = liveness_timing::of(run.cluster.network),
                                         .servers = run.cluster.servers(),
                                         .lying_servers = run.cluster.replication.byzantine,
                                         .where = where,
                                         .compressed = run.training.compressed,
                                         .steps = run.training.steps,
                                         .recall = recall,
                                         .parts = run.training.parts,
                                         .loop = loop}));
             });
}

caf::actor local_actors::add(member who, std::shared_ptr<trainer> computer, spawner spawn) {
  injector_setup injector{.self = who,
                          .faults = faults_.of(who),
                          .known = plan_.surface(),
                          .helper = around_.helper,
                          .computer = std::move(computer),
                          .out = around_.out,
                          .host = around_.host,
                          .timing = liveness_timing::of(plan_.cluster.network),
                          .lying_servers = plan_.cluster.replication.byzantine};
  injector.spawn_inner = [who, spawn = std::move(spawn), next = around_.next_incarnation](
                             std::shared_ptr<link> out, std::shared_ptr<trainer> way) {
    return spawn(outlet(who, next(), std::move(out)), std::move(way));
  };
  auto actor = injector.faults->counts.empty()
                   ? injector.spawn_inner(around_.out, injector.computer)
                   : injectors_.emplace_back(spawn_fault_injector(system_, std::move(injector)));
  addresses_->add(who, actor.address());
  return actor;
}

void local_actors::start() const {
  for (const auto& server : servers_)
    caf::anon_send(server, tick{});
  for (const auto& worker : workers_)
    caf::anon_send(worker, tick{});
  for (const auto& peer : peers_)
    caf::anon_send(peer, tick{});
}

void local_actors::tell_owners(const caf::message& order) const {
  for (const auto& server : servers_)
    caf::anon_send(caf::actor_cast<caf::actor>(server), order);
  for (const auto& peer : peers_)
    caf::anon_send(caf::actor_cast<caf::actor>(peer), order);
}

void local_actors::halt_workers(const ending& end) const {
  for (const auto& worker : workers_)
    caf::anon_send(worker, halt{end});
}

void local_actors::flush_injectors() const {
  const caf::scoped_actor self(system_);
  bool is_answered = true;
  for (auto injector = injectors_.begin(); is_answered && injector != injectors_.end(); ++injector)
    self->request(*injector, std::chrono::milliseconds(500), caf::flush_atom::value)
        .receive([](caf::ok_atom) {}, [&](const caf::error&) { is_answered = false; });
}

void local_actors::report_gone(const worker_gone& notice) const {
  for (const auto& server : servers_)
    caf::anon_send(server, notice);
}

} // namespace starling
