#include <deque>
#include <utility>

#include <caf/send.hpp>
#include <fmt/ranges.h>

#include <starling/actors/protocol/former_members.hpp>
#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/node/hosting/node.hpp>
#include <starling/runtime/node/hosting/remote_nodes.hpp>
#include <starling/runtime/node/plan/model_description.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

/// A server that has yet to learn the model gets our hello, which has it.
wire::admission_policy teach_model(wire::admission_policy usual, std::set<std::string> servers) {
  return [usual = std::move(usual), servers = std::move(servers)](
             wire::hello ours, const wire::hello& theirs, const auto& certified) {
    if (!servers.contains(theirs.node) || model_description::text_among(theirs.facts))
      return usual(ours, theirs, certified);
    std::erase_if(ours.facts, [](const fact& item) { return item.topic == fact_topic::model; });
    auto decision = usual(ours, theirs, certified);
    decision.is_postponed = decision.is_greeted = true;
    return decision;
  };
}

/// A node that cannot hold the connections that the run needs to start says so at once, and does
/// not wait for them in vain. Peers connect only as they have something to send.
void require_descriptors_for(const plan& run, size_t other_nodes) {
  if (run.gossip || run.cluster.is_open() || other_nodes == 0)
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

struct running_node::dial_log {
  std::mutex mutex;
  std::map<std::string, wire::dial_status> by_node;
  devices_by_node devices;
  std::deque<std::string> forgotten; ///< The last few nodes, which the summary still lists.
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
  const bool has_port = !part.listeners.empty();
  if (part.hosted.size() < run.cluster.nodes.size() || part.local_listener.is_open())
    connect(system, run, part);
  actors_ = std::make_unique<local_actors>(
      system, run,
      surroundings{.out = route_between(local_, wire_),
                   .host = std::move(host),
                   .next_incarnation = fresh_identity,
                   .checkpoints = std::move(checkpoints),
                   .loop = part.loop ? std::optional(part.loop->traits) : std::nullopt,
                   .desk = part.gate ? part.gate->desk() : std::make_shared<admission_desk>(),
                   .has_founders = part.is_local_run,
                   .is_resuming = part.is_resuming,
                   .has_port = has_port},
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
  std::set<std::string> owners;
  for (const auto& spec : run.owner_nodes())
    if (!spec.is_open)
      owners.insert(spec.name);
  if (run.external && !run.gossip && run.cluster.is_open())
    settings.admit = teach_model(wire::admit_listed(settings.remotes, settings.registry), owners);
  require_descriptors_for(run, settings.remotes.size());
  settings.is_local = [local = local_](member who) { return local->holds(who); };
  settings.deliver = [local = local_](packet message) { local->carry(std::move(message)); };
  settings.send_token = [local = local_](member to, std::shared_ptr<void> token) {
    caf::anon_send(local->find(to), mailbox_token{std::move(token)});
  };
  settings.dial_outcome = [log = dials_, owners](const std::string& other,
                                                 wire::dial_status status) {
    const std::scoped_lock lock(log->mutex);
    status.is_evicted &= owners.contains(other); // No other node has a say in that.
    log->has_joined |= status.failure.empty();
    if (status.is_refused && !status.is_evicted && log->has_joined &&
        std::exchange(log->last_refusal, status.failure) != status.failure)
      logger().warn("{}", status.failure);
    log->by_node[other] = std::move(status);
  };
  settings.self.device = dials_->devices.at(settings.self.node);
  settings.greeted = [log = dials_](const std::string& other, const wire::hello& theirs) {
    const std::scoped_lock lock(log->mutex);
    log->devices[other] = theirs.device;
  };
  settings.forgotten = [log = dials_](const std::string& other) {
    const std::scoped_lock lock(log->mutex);
    log->by_node.erase(other);
    log->forgotten.push_back(other);
    if (log->forgotten.size() <= former_members::kept_max)
      return;
    if (!log->by_node.contains(log->forgotten.front()))
      log->devices.erase(log->forgotten.front());
    log->forgotten.pop_front();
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
    const bool is_final = status.is_refused && (!dials_->has_joined || status.is_evicted ||
                                                (status.is_name_taken && !has_server_));
    if (is_final && ++refusals > liars_) {
      auto decision = status;
      // Without TLS, a newcomer tries the names of its group in turn.
      decision.is_name_taken |= status.is_evicted && !dials_->has_joined;
      return decision;
    }
    if (!status.failure.empty())
      failures.push_back(status.failure);
  }
  return {.failure = fmt::to_string(fmt::join(failures, "; "))};
}

} // namespace starling
