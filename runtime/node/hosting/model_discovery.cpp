#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include <fcntl.h>

#include <starling/actors/server/lobby.hpp>
#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/node/admin/admin_service.hpp>
#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/node/hosting/model_discovery.hpp>
#include <starling/runtime/node/hosting/remote_nodes.hpp>
#include <starling/runtime/system/fork_guard.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

/// The model that each workers' node has described. Thread-safe.
class model_votes {
public:
  explicit model_votes(int needed) : needed_(needed) {}

  /// Throws `config::error` for a malformed description.
  void add(const std::string& node, const std::string& text) {
    model_description described(text);
    const std::scoped_lock lock(mutex_);
    by_node_[node] = text;
    if (!agreed_ &&
        std::ranges::count(by_node_, text, [](const auto& vote) { return vote.second; }) >= needed_)
      agreed_ = std::move(described);
  }

  /// Takes the word of another server.
  void decide(const std::string& text) {
    model_description described(text);
    const std::scoped_lock lock(mutex_);
    agreed_ = std::move(described);
  }

  int voters() const {
    const std::scoped_lock lock(mutex_);
    return static_cast<int>(by_node_.size());
  }

  std::optional<model_description> agreed() const {
    const std::scoped_lock lock(mutex_);
    return agreed_;
  }

private:
  int needed_;
  mutable std::mutex mutex_;
  std::map<std::string, std::string> by_node_;
  std::optional<model_description> agreed_;
};

/// Refuses whom `usual` would, but for the facts about the model. Those count as a vote. In an open
/// run, a server that lacks the model too is let in.
wire::admission_policy admit_to_vote(wire::admission_policy usual, const config::cluster& cluster,
                                     std::shared_ptr<model_votes> votes) {
  return [usual = std::move(usual), nodes = config::node_tables(cluster), votes = std::move(votes)](
             const wire::hello& ours, wire::hello theirs, const auto& certified) {
    const auto text = model_description::text_among(theirs.facts);
    std::erase_if(theirs.facts, [](const fact& item) { return item.topic == fact_topic::model; });
    wire::admission decision = usual(ours, theirs, certified);
    if (decision.objection || decision.is_postponed)
      return decision;
    const auto caller = nodes.node_named(theirs.node).value();
    const bool is_fellow = nodes.is_open() && caller.servers.count > 0;
    decision.is_postponed = text || !is_fellow;
    try {
      if (text && is_fellow)
        votes->decide(*text);
      else if (text && caller.workers.count > 0)
        votes->add(theirs.node, *text);
    } catch (const config::error& malformed) {
      decision.objection = malformed.what();
    }
    return decision;
  };
}

file_descriptor duplicate_listener(const file_descriptor& listener) {
  file_descriptor copy(fcntl(listener.get(), F_DUPFD_CLOEXEC, 0));
  if (copy.is_open())
    keep_from_forks(copy.get());
  return copy;
}

/// Hears the workers' hellos, and leaves the node's ports open for the endpoint that comes next. In
/// an open run it also has a stand-in for each server here, which admits the workers.
class waiting_room {
public:
  waiting_room(const plan& run, const node_role& part, const std::shared_ptr<model_votes>& votes)
      : admin_(run, part.hosted, part.is_local_run, part.gate),
        gate_(part.gate),
        name_(part.hosted.front().name),
        wire_(std::make_shared<wire::endpoint>(system_.get(), settings_of(run, part, votes))) {
    const auto timing = liveness_timing::of(run.cluster.network);
    const registrar_setup admission{std::make_shared<config::node_tables>(run.cluster),
                                    gate_->desk()};
    for (const auto who : members_of(part.hosted.front())) {
      if (who.kind != role::server)
        continue;
      servers_.push_back(who);
      if (!run.cluster.is_open())
        continue;
      lobbies_.push_back(spawn_member(
          system_.get(), {.self = who,
                          .tick_interval = timing.tick,
                          .machine = make_lobby({who, fresh_identity(), timing}, admission),
                          .out = route_between(local_, wire_)}));
      local_->add(who, lobbies_.back().address());
    }
    for (const auto& lobby : lobbies_)
      caf::anon_send(lobby, tick{});
    review();
    wire_->open();
  }

  waiting_room(const waiting_room&) = delete;
  waiting_room& operator=(const waiting_room&) = delete;

  ~waiting_room() {
    wire_->close();
    for (const auto& lobby : lobbies_)
      caf::anon_send_exit(lobby, caf::exit_reason::user_shutdown);
  }

  bool is_evicted() const { return is_evicted_ || gate_->is_evicted(name_); }

  /// Returns whether an operator has ordered a stop.
  bool review() {
    for (const auto who : servers_)
      admin_.board.note(status_report{.own = {.who = who, .state = "waiting"}});
    for (const auto& order : gate_->review())
      for (const auto& lobby : lobbies_)
        caf::anon_send(lobby, order);
    return admin_.is_stop_ordered();
  }

private:
  wire::endpoint_settings settings_of(const plan& run, const node_role& part,
                                      const std::shared_ptr<model_votes>& votes) {
    auto settings = endpoint_settings_of(run, part);
    if (!run.cluster.is_open())
      std::erase_if(settings.remotes, [](const auto& node) { return node.dial_at.has_value(); });
    require_descriptors(part.listeners.size() + descriptors_reserved, "to listen for workers");
    std::ranges::transform(part.listeners, back_inserter(settings.listeners), duplicate_listener);
    settings.local_listener = duplicate_listener(part.local_listener);
    settings.shares_listeners = true;
    settings.admit =
        admit_to_vote(wire::admit_listed(settings.remotes, settings.registry), run.cluster, votes);
    settings.answered = [votes](const wire::hello& theirs) {
      if (const auto text = model_description::text_among(theirs.facts))
        votes->decide(*text);
    };
    settings.is_local = [local = local_](member who) { return local->holds(who); };
    settings.deliver = [local = local_](packet message) { local->carry(std::move(message)); };
    settings.dial_outcome = [this, &run](const std::string& node, const wire::dial_status& status) {
      if (status.is_evicted && run.cluster.node_named(node).value().servers.count > 0)
        is_evicted_ = true;
    };
    settings.answer = std::bind_front(&admin_service::answer, &admin_);
    return settings;
  }

  admin_service admin_;
  std::shared_ptr<gatekeeper> gate_;
  std::string name_;
  std::atomic<bool> is_evicted_ = false;
  own_actor_system system_;
  std::shared_ptr<directory> local_ = std::make_shared<directory>();
  std::shared_ptr<wire::endpoint> wire_;
  std::vector<member> servers_;
  std::vector<caf::actor> lobbies_;
};

ending failed_to_discover(std::string reason) {
  return {.status = run_status::failed, .reason = std::move(reason)};
}

/// Throws `shortage`.
std::variant<model_description, ending> collect_votes(const plan& run, const node_role& part,
                                                      const host_options& given) {
  using clock = std::chrono::steady_clock;
  const int workers = part.is_local_run ? run.cluster.workers() : run.cluster.listed_trainers();
  const int workers_needed = worker_quorum{workers, run.cluster.protocol.min_workers,
                                           run.training.aggregation.rows_needed()}
                                 .to_start();
  const int votes_needed = run.training.aggregation.votes_needed(workers_needed);
  const auto votes = std::make_shared<model_votes>(votes_needed);
  waiting_room room(run, part, votes);
  const bool is_open = run.cluster.is_open() && !part.is_local_run;
  const bool is_patient = is_open && run.cluster.network.waits_for_workers;
  const auto limit = run.cluster.network.join_timeout;
  logger().info("waiting {} for the workers' model",
                is_patient ? "without limit" : "up to " + config::to_string(limit));
  for (const auto deadline = is_patient ? clock::time_point::max() : clock::now() + limit;
       clock::now() < deadline && (is_open || votes->voters() < workers) && !votes->agreed();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (room.review())
      return stop_request{}.end;
    if (room.is_evicted())
      return failed_to_discover(registrar::eviction_notice);
    require_descriptors(1, "for the workers' connections");
    if (auto request = given.stop_requested())
      return std::move(request->end);
    const auto& [gone, end] = given.deployed->news();
    if (end)
      return *end;
    if (!gone.empty() && workers - std::ssize(gone) < workers_needed)
      return failed_to_discover("too few workers are left to start, since " + gone.back().reason);
  }
  if (auto agreed = votes->agreed())
    return std::move(*agreed);
  if (votes->voters() >= votes_needed)
    return failed_to_discover(
        fmt::format("workers may lie, so {} must have the same model, and they do not; build it "
                    "alike on all nodes, after torch.manual_seed with one seed",
                    votes_needed));
  return failed_to_discover(
      fmt::format("waited {} for workers to bring the model; start them sooner, check this node's "
                  "address, or raise network.join_timeout",
                  config::to_string(limit)));
}

} // namespace

std::variant<model_description, ending> await_description(const plan& run, const node_role& part,
                                                          const host_options& given) {
  try {
    return collect_votes(run, part, given);
  } catch (const std::runtime_error& obstacle) {
    return failed_to_discover(explained(obstacle));
  }
}

} // namespace starling
