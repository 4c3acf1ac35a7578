#include <random>
#include <utility>

#include <caf/send.hpp>
#include <fmt/ranges.h>

#include <starling/runtime/node/hosting/node.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

/// An id for a process or an incarnation. It is not from the seed, since it must differ each time
/// that the same file is run.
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

/// The most that the tensors of one message from `other` to `self` can hold.
size_t tensor_bytes_max(const plan& run, const config::node& self, const config::node& other) {
  const auto sizes = sizes_of(run.tensors);
  const auto codecs = run.codecs();
  // A codec can be set up to take more than the values do.
  const size_t model = sizes.bytes() - sizes.parameters * sizeof(float) +
                       step_settings::bytes_max(run.training.parts) +
                       std::max({sizes.parameters * sizeof(float), codecs.upload->usual_bytes(),
                                 codecs.download ? codecs.download->usual_bytes() : 0});
  if (run.gossip)
    return model + sizeof(int64_t) * static_cast<size_t>(run.cluster.peers());
  const size_t loop = run.external ? run.external->state_bytes_max() : 0;
  const size_t mask = run.training.compressed.sends_masks ? 2 * sizes.parameters + 64 : 0;
  if (run.cluster.replication.kind != config::replication_kind::failover ||
      self.servers.count == 0 || other.servers.count == 0)
    return model * (run.training.workers_have_momentum ? 2 : 1) + mask + loop;
  // A backup's copy has the model, the optimizer's and the rule's state, for each worker a momentum
  // or masks, a gradient that waits, and statistics, which grow with the spread of staleness.
  const auto workers = static_cast<size_t>(run.cluster.workers());
  return model * (4 + 2 * workers) + workers * 8 * mask + workers * (size_t{16} << 20U) + loop;
}

/// A node that cannot hold the connections that the run needs to start says so at once, and does
/// not wait for them in vain. Peers connect only as they have something to send.
void require_descriptors_for(const plan& run, size_t other_nodes) {
  if (run.gossip || other_nodes == 0)
    return;
  const auto workers = static_cast<size_t>(run.cluster.workers());
  const auto workers_needed =
      static_cast<size_t>(run.cluster.protocol.min_workers.value_or(workers));
  const size_t connections = (other_nodes * workers_needed + workers - 1) / workers;
  require_descriptors(connections + 2 * descriptors_reserved,
                      fmt::format("for its files and {} other nodes", connections));
}

} // namespace

wire::device_note announce(const config::node& node, const placement& where) {
  if (!where.reason.empty())
    logger().warn(
        "node {} does Starling's own work on the CPU{}, since {}", node.name,
        where.modules.is_cuda() ? " and runs the model on " + to_string(where.modules) : "",
        where.reason);
  else if (where.kernels.is_cuda())
    logger().info("node {} computes on {}", node.name, to_string(where.kernels));
  return {.name = to_string(where.kernels), .reason = where.reason};
}

wire::endpoint_settings endpoint_settings_of(const plan& run, const node_role& part) {
  const auto& self = part.hosted.front();
  const bool is_whole = part.hosted.size() == run.cluster.nodes.size();
  wire::endpoint_settings settings{.self = {.node = self.name, .instance = fresh_identity()},
                                   .tls = part.tls,
                                   .is_insecure = run.cluster.network.insecure,
                                   .timing = liveness_timing::of(run.cluster.network)};
  if (!is_whole)
    settings.self.facts = run.facts();
  for (const auto& other : run.cluster.nodes) {
    if (is_whole || other.name == self.name || self.owners().count + other.owners().count == 0)
      continue;
    // Workers dial servers, and a server those before it. A peer dials whom it has something for.
    const bool is_before = other.owners().first < self.owners().first;
    const bool dials =
        run.gossip || (other.servers.count > 0 && (self.servers.count == 0 || is_before));
    settings.remotes.push_back(
        {.name = other.name,
         .members = members_of(other),
         .dial_at = dials ? std::optional(part.addresses.at(other.name)) : std::nullopt,
         .tensor_bytes_max = run.lacks_model() ? 0 : tensor_bytes_max(run, self, other),
         .is_on_demand = run.gossip != nullptr,
         .yields = is_before,
         .group = other.shared_identity()});
  }
  return settings;
}

struct running_node::dial_log {
  std::mutex mutex;
  std::map<std::string, wire::dial_status> by_node;
  devices_by_node devices;
  bool has_joined = false;
  std::string last_refusal;
};

running_node::running_node(caf::actor_system& system, const plan& run, node_role part,
                           std::shared_ptr<observer> host, checkpoint_source checkpoints)
    : dials_(std::make_shared<dial_log>()),
      liars_(run.gossip ? run.gossip->liars : run.cluster.replication.byzantine),
      has_server_(part.hosted.front().owners().count > 0),
      loop_(part.loop ? part.loop->mailbox : nullptr) {
  for (const auto& spec : part.hosted)
    dials_->devices[spec.name] = announce(spec, run.place(spec));
  if (part.hosted.size() < run.cluster.nodes.size() || part.local_listener.is_open())
    connect(system, run, part);
  actors_ = std::make_unique<local_actors>(
      system, run,
      surroundings{.out = std::make_shared<router>(local_, wire_),
                   .host = std::move(host),
                   .next_incarnation = fresh_identity,
                   .checkpoints = std::move(checkpoints),
                   .loop = part.loop ? std::optional(part.loop->traits) : std::nullopt},
      local_);
  try {
    for (const auto& spec : part.hosted)
      add_actors(run, spec);
  } catch (...) {
    stop();
    throw;
  }
  actors_->start();
  if (wire_)
    wire_->open();
}

running_node::~running_node() {
  stop();
}

void running_node::add_actors(const plan& run, const config::node& spec) {
  const auto where = run.place(spec);
  caf::actor served;
  for (const auto who : members_of(spec)) {
    if (who.kind == role::server) {
      actors_->add_server(who.rank, where.kernels);
    } else if (loop_) {
      served = actors_->add_trainer(who, where.kernels, loop_);
    } else {
      const auto& thread = trainers_.emplace_back(
          std::make_shared<trainer_thread>(who, make_learner(run.task, where)));
      thread->start(actors_->add_trainer(who, where.kernels, thread), *run.task.backend);
    }
  }
  if (loop_)
    loop_->attach({spec.name, served ? spec.trainers().first : 0, where.kernels}, served);
}

// The actors share the wire and the trainers, so dropping our hold on them would stop neither.
void running_node::stop() {
  if (wire_)
    wire_->close();
  for (const auto& thread : trainers_)
    thread->stop();
  if (loop_)
    loop_->detach();
}

void running_node::connect(caf::actor_system& system, const plan& run, node_role& part) {
  auto settings = endpoint_settings_of(run, part);
  settings.listeners = std::move(part.listeners);
  settings.local_listener = std::move(part.local_listener);
  settings.run = part.identity;
  settings.answer = part.answer;
  require_descriptors_for(run, settings.remotes.size());
  settings.is_local = [local = local_](member who) { return local->holds(who); };
  settings.deliver = [local = local_](packet message) { local->carry(std::move(message)); };
  settings.send_token = [local = local_](member to, std::shared_ptr<void> token) {
    caf::anon_send(local->find(to), mailbox_token{std::move(token)});
  };
  settings.dial_outcome = [log = dials_](const std::string& other, wire::dial_status status) {
    const std::scoped_lock lock(log->mutex);
    log->has_joined |= status.failure.empty();
    if (status.is_refused && log->has_joined &&
        std::exchange(log->last_refusal, status.failure) != status.failure)
      logger().warn("{}", status.failure);
    log->by_node[other] = std::move(status);
  };
  settings.self.device = dials_->devices.at(settings.self.node);
  settings.greeted = [log = dials_](const std::string& other, const wire::hello& theirs) {
    const std::scoped_lock lock(log->mutex);
    log->devices[other] = theirs.device;
  };
  wire_ = std::make_shared<wire::endpoint>(system, std::move(settings));
}

devices_by_node running_node::devices() const {
  const std::scoped_lock lock(dials_->mutex);
  return dials_->devices;
}

wire::dial_status running_node::dialling() const {
  const std::scoped_lock lock(dials_->mutex);
  int refusals = 0;
  std::vector<std::string> failures;
  for (const auto& [other, status] : dials_->by_node) {
    // A node that has joined the run takes a refusal for the other node's fault, and goes on. The
    // exception is a worker whose name another process has taken: it has no state to lose.
    const bool is_final =
        status.is_refused && (!dials_->has_joined || (status.is_name_taken && !has_server_));
    if (is_final && ++refusals > liars_)
      return status;
    if (!status.failure.empty())
      failures.push_back(status.failure);
  }
  return {.failure = fmt::to_string(fmt::join(failures, "; "))};
}

} // namespace starling
