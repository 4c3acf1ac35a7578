#include <mutex>
#include <thread>
#include <utility>

#include <fcntl.h>

#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/node/hosting/model_discovery.hpp>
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

/// Refuses whom `usual` would, but for the facts about the model. Those count as a vote.
wire::admission_policy admit_to_vote(wire::admission_policy usual, std::vector<config::node> nodes,
                                     std::shared_ptr<model_votes> votes) {
  return [usual = std::move(usual), nodes = std::move(nodes), votes = std::move(votes)](
             const wire::hello& ours, wire::hello theirs, const auto& certified) {
    const auto text = model_description::text_among(theirs.facts);
    std::erase_if(theirs.facts, [](const fact& item) { return item.topic == fact_topic::model; });
    wire::admission decision = usual(ours, theirs, certified);
    decision.is_postponed = true;
    try {
      if (!decision.objection && text &&
          std::ranges::find(nodes, theirs.node, &config::node::name)->workers.count > 0)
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

/// For an endpoint that only hears hellos, and leaves the node's ports open for the next one.
wire::endpoint_settings settings_for_voting(const plan& run, const node_role& part,
                                            std::shared_ptr<model_votes> votes) {
  auto settings = endpoint_settings_of(run, part);
  std::erase_if(settings.remotes, [](const auto& node) { return node.dial_at.has_value(); });
  require_descriptors(part.listeners.size() + descriptors_reserved, "to listen for workers");
  std::ranges::transform(part.listeners, back_inserter(settings.listeners), duplicate_listener);
  settings.local_listener = duplicate_listener(part.local_listener);
  settings.shares_listeners = true;
  settings.admit =
      admit_to_vote(wire::admit_listed(settings.remotes), run.cluster.nodes, std::move(votes));
  settings.answer = [](std::string_view /*request*/) {
    return R"({"error": "it is still waiting for its workers' model"})";
  };
  return settings;
}

ending failed_to_discover(std::string reason) {
  return {.status = run_status::failed, .reason = std::move(reason)};
}

/// Throws `shortage`.
std::variant<model_description, ending> collect_votes(const plan& run, const node_role& part,
                                                      const host_options& given) {
  using clock = std::chrono::steady_clock;
  const int workers = run.cluster.workers();
  const int workers_needed = worker_quorum{workers, run.cluster.protocol.min_workers,
                                           run.training.aggregation.rows_needed()}
                                 .to_start();
  const int votes_needed = run.training.aggregation.votes_needed(workers_needed);
  const auto votes = std::make_shared<model_votes>(votes_needed);
  own_actor_system system;
  wire::endpoint listening(system.get(), settings_for_voting(run, part, votes));
  listening.open();
  const auto limit = run.cluster.network.join_timeout;
  logger().info("waiting up to {} for the workers' model", config::to_string(limit));
  for (const auto deadline = clock::now() + limit;
       clock::now() < deadline && votes->voters() < workers && !votes->agreed();) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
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
