#include <random>

#include <caf/actor_system.hpp>
#include <caf/send.hpp>

#include <starling/actors/server.hpp>
#include <starling/actors/worker.hpp>
#include <starling/runtime/node.hpp>

namespace starling {
namespace {

/// Not from the seed: it must differ each time that the same file is run.
uint64_t fresh_identity() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

/// Sends each message to an actor here, or else to the wire.
class router : public link {
public:
  router(std::shared_ptr<directory> local, std::shared_ptr<link> remote)
      : local_(std::move(local)), remote_(std::move(remote)) {}

  void carry(packet message) override {
    link& next = local_->holds(head_of(message).to) ? *local_ : *remote_;
    next.carry(std::move(message));
  }

private:
  std::shared_ptr<directory> local_;
  std::shared_ptr<link> remote_;
};

std::vector<member> members_of(const config::node& spec) {
  std::vector<member> members;
  for (int rank = spec.servers.first; rank < spec.servers.end(); ++rank)
    members.push_back(member::server(rank));
  for (int rank = spec.workers.first; rank < spec.workers.end(); ++rank)
    members.push_back(member::worker(rank));
  return members;
}

} // namespace

struct node::dial_log {
  std::mutex mutex;
  std::string failure;
  std::vector<worker_actor> to_halt_if_refused;
};

node::node(caf::actor_system& system, const plan& run, node_role part,
           std::shared_ptr<observer> host)
    : dials_(std::make_shared<dial_log>()) {
  try {
    if (part.hosted.size() < run.cluster.nodes.size())
      connect(system, run, part);
    const auto out = std::make_shared<router>(local_, wire_);
    for (const auto& spec : part.hosted)
      spawn_actors(system, run, spec, out, host);
  } catch (...) {
    shut_down(); // An actor system waits for its actors when it is destroyed.
    throw;
  }
  dials_->to_halt_if_refused = workers_;
  caf::anon_send(server_, tick{});
  for (const auto& worker : workers_)
    caf::anon_send(worker, tick{});
  if (wire_)
    wire_->open();
}

node::~node() {
  shut_down();
}

void node::connect(caf::actor_system& system, const plan& run, node_role& part) {
  const auto& self = part.hosted.front();
  wire::endpoint_settings settings{
      .self = {.node = self.name, .instance = fresh_identity(), .facts = run.facts()},
      .listeners = std::move(part.listeners),
      .tensor_bytes_max = sizes_of(run.tensors).bytes(),
      .beat = pace::of(run.cluster.network)};
  for (const auto& other : run.cluster.nodes) {
    if (other.servers.count > 0 && self.servers.count == 0)
      settings.peers.push_back({other.name, members_of(other), part.server_address});
    else if (other.servers.count == 0 && self.servers.count > 0)
      settings.peers.push_back({other.name, members_of(other)});
  }
  settings.is_local = [local = local_](member who) { return local->holds(who); };
  settings.deliver = [local = local_](packet message) { local->carry(std::move(message)); };
  settings.dial_outcome = [log = dials_](std::string failure) {
    const std::scoped_lock lock(log->mutex);
    log->failure = std::move(failure);
  };
  settings.refused = [log = dials_](const std::string& reason) {
    const std::scoped_lock lock(log->mutex);
    log->failure.clear();
    for (const auto& worker : log->to_halt_if_refused)
      caf::anon_send(worker, starling::halt{{.status = run_status::failed, .reason = reason}});
  };
  wire_ = std::make_shared<wire::endpoint>(system, std::move(settings));
}

void node::spawn_actors(caf::actor_system& system, const plan& run, const config::node& spec,
                        const std::shared_ptr<link>& out, const std::shared_ptr<observer>& host) {
  const auto where = run.place(spec);
  const auto beat = pace::of(run.cluster.network);
  for (const auto who : members_of(spec)) {
    outlet voice(who, fresh_identity(), out);
    if (who.kind == role::server) {
      auto start = make_learner(run.task)->initial_weights();
      start.parameters = start.parameters.to(where.kernels);
      server_ = spawn_server(system, {.out = std::move(voice),
                                      .host = host,
                                      .training = run.training,
                                      .start = std::move(start),
                                      .min_workers = run.cluster.protocol.min_workers,
                                      .beat = beat});
      local_->add(who, server_.address());
      continue;
    }
    const auto loop = std::make_shared<trainer_thread>(who.rank, make_learner(run.task, where));
    const auto worker = spawn_worker(system, {.out = std::move(voice),
                                              .host = host,
                                              .computer = loop,
                                              .sizes = sizes_of(run.tensors),
                                              .filter = run.cluster.worker,
                                              .beat = beat});
    workers_.push_back(worker);
    trainers_.push_back(loop);
    local_->add(who, worker.address());
    loop->start(worker);
  }
}

void node::shut_down() {
  if (wire_)
    wire_->close();
  caf::anon_send_exit(server_, caf::exit_reason::user_shutdown);
  for (const auto& worker : workers_)
    caf::anon_send_exit(worker, caf::exit_reason::user_shutdown);
  for (const auto& loop : trainers_)
    loop->stop();
  const std::scoped_lock lock(dials_->mutex);
  dials_->to_halt_if_refused.clear();
}

void node::halt(const ending& end) const {
  if (server_)
    caf::anon_send(server_, starling::halt{end});
  else
    for (const auto& worker : workers_)
      caf::anon_send(worker, starling::halt{end});
}

void node::report_gone(const worker_gone& notice) const {
  caf::anon_send(server_, notice);
}

std::string node::dial_failure() const {
  const std::scoped_lock lock(dials_->mutex);
  return dials_->failure;
}

} // namespace starling
