#include <random>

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

} // namespace

struct node::dial_log {
  std::mutex mutex;
  dial_status status;
};

node::node(caf::actor_system& system, const plan& run, node_role part,
           std::shared_ptr<observer> host,
           std::function<std::optional<saved_state>()> last_checkpoint)
    : dials_(std::make_shared<dial_log>()) {
  if (part.hosted.size() < run.cluster.nodes.size())
    connect(system, run, part);
  actors_ =
      std::make_unique<local_actors>(system, run,
                                     surroundings{.out = std::make_shared<router>(local_, wire_),
                                                  .host = std::move(host),
                                                  .next_incarnation = fresh_identity,
                                                  .last_checkpoint = std::move(last_checkpoint)},
                                     local_);
  try {
    for (const auto& spec : part.hosted) {
      const auto where = run.place(spec);
      if (spec.servers.count > 0)
        actors_->add_server(where.kernels);
      for (int rank = spec.workers.first; rank < spec.workers.end(); ++rank) {
        const auto& loop = trainers_.emplace_back(
            std::make_shared<trainer_thread>(rank, make_learner(run.task, where)));
        loop->start(actors_->add_worker(rank, loop));
      }
    }
  } catch (...) {
    stop();
    throw;
  }
  actors_->start();
  if (wire_)
    wire_->open();
}

node::~node() {
  stop();
}

// The actors share the wire and the trainers, so dropping our hold on them would stop neither.
void node::stop() {
  if (wire_)
    wire_->close();
  for (const auto& loop : trainers_)
    loop->stop();
}

void node::connect(caf::actor_system& system, const plan& run, node_role& part) {
  const auto& self = part.hosted.front();
  wire::endpoint_settings settings{
      .self = {.node = self.name, .instance = fresh_identity(), .facts = run.facts()},
      .listeners = std::move(part.listeners),
      .tensor_bytes_max =
          sizes_of(run.tensors).bytes() * (run.training.workers_have_momentum ? 2 : 1),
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
    log->status = {.failure = std::move(failure)};
  };
  settings.refused = [log = dials_](std::string reason, bool is_name_taken) {
    const std::scoped_lock lock(log->mutex);
    log->status = {
        .failure = std::move(reason), .is_refused = true, .is_name_taken = is_name_taken};
  };
  wire_ = std::make_shared<wire::endpoint>(system, std::move(settings));
}

dial_status node::dialling() const {
  const std::scoped_lock lock(dials_->mutex);
  return dials_->status;
}

} // namespace starling
