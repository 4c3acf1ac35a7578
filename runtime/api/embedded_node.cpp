#include <atomic>
#include <cmath>
#include <condition_variable>
#include <thread>

#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/runtime/api/handle_actor.hpp>
#include <starling/runtime/api/source.hpp>
#include <starling/runtime/node/launch/launch.hpp>
#include <starling/runtime/node/launch/loading.hpp>
#include <starling/runtime/node/launch/threads.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

config::node node_to_embed(const caf::actor_system& system, const plan& run,
                           const std::string& name) {
  const auto found = run.nodes_named(name);
  const auto& spec = found.front();
  if (found.size() > 1)
    throw setup_error(
        fmt::format("{} is a group; name one of its nodes, such as {}", name, spec.name));
  if (run.cluster.model.is_external() && spec.trainers().count > 0)
    throw setup_error(
        fmt::format("node {} trains an external model; use starling::join", spec.name));
  if (run.cluster.nodes.size() > 1 && !system.has_middleman())
    throw setup_error(
        "the actor system cannot reach other nodes; call load<caf::io::middleman>() on its config");
  return spec;
}

/// Forwards the node's steps and events to the handle actors, and wakes the threads that wait for
/// the node to start or end.
class event_forwarder : public node_watcher {
public:
  struct handle {
    caf::actor actor;
    std::shared_ptr<model_slot> newest = std::make_shared<model_slot>();
  };

  explicit event_forwarder(role owners) : owners_(owners) {}

  void started(const local_actors& actors) override {
    for (const auto& [who, own] : handles)
      caf::anon_send(own.actor, attachment{actors.find(who)});
    const std::scoped_lock lock(mutex_);
    has_started_ = true;
    changed_.notify_all();
  }

  void stepped(const update_record& update, const weights& snapshot) override {
    const member who{.kind = owners_, .rank = update.rank};
    const auto& [actor, newest] = handles.at(who);
    {
      const std::scoped_lock lock(newest->mutex);
      newest->step = update.step;
      newest->values = snapshot;
    }
    caf::anon_send(actor, model_update{to_string(who), update.step, update.lr ? update.loss : NAN});
  }

  void happened(const event& news) override { tell_all(published(news)); }

  void ended(const ending& end, std::exception_ptr failure) {
    tell_all(published(end));
    const std::scoped_lock lock(mutex_);
    end_ = published(end);
    failure_ = std::move(failure);
    changed_.notify_all();
  }

  /// Rethrows the exception that has kept the node from starting, if any.
  void await_start() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return has_started_ || end_; });
    if (!has_started_ && failure_)
      std::rethrow_exception(failure_);
  }

  std::optional<run_end> await_end(duration limit) {
    std::unique_lock lock(mutex_);
    constexpr duration limit_max = std::chrono::years(100); // Or the deadline would overflow.
    changed_.wait_for(lock, std::min(limit, limit_max), [&] { return end_.has_value(); });
    return end_;
  }

  std::map<member, handle> handles; ///< Filled before the node starts.

private:
  void tell_all(const auto& message) const {
    for (const auto& next : handles)
      caf::anon_send(next.second.actor, message);
  }

  role owners_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_started_ = false;
  std::optional<run_end> end_;
  std::exception_ptr failure_;
};

} // namespace

class embedded_node::state {
public:
  state(caf::actor_system& system, host_options options, const std::string& name)
      : plan_(std::make_shared<plan>(load_plan(options))),
        awaits_model(plan_->lacks_model()),
        forwarder(std::make_shared<event_forwarder>(plan_->gossip ? role::peer : role::server)) {
    const auto spec = node_to_embed(system, *plan_, name);
    auto& keys = plan_->cluster.run;
    keys.out = absolute(keys.out); // The application may change its folder.
    if (const auto threads = threads_in_application(*plan_, spec))
      configure_libtorch(static_cast<int>(*threads));
    options.system = &system;
    options.watcher = forwarder;
    options.stop_requested = [flag = is_stopping_] {
      return *flag ? std::optional(stop_request{.may_be_back = true}) : std::nullopt;
    };
    for (const auto who : members_of(spec))
      add_handle(system, who);
    host_ = start_thread([this, spec, given = std::move(options)] { host_node(spec, given); });
  }

  state(const state&) = delete;
  state& operator=(const state&) = delete;

  ~state() {
    *is_stopping_ = true;
    host_.join();
    for (const auto& next : forwarder->handles)
      caf::anon_send_exit(next.second.actor, caf::exit_reason::user_shutdown);
  }

private:
  void add_handle(caf::actor_system& system, member who) {
    auto& [actor, newest] = forwarder->handles[who];
    actor = spawn_handle_actor(system, who, plan_, newest, [flag = is_stopping_] { *flag = true; });
    if (who.kind == role::server)
      servers.push_back(caf::actor_cast<server_handle>(actor));
    else if (who.kind == role::worker)
      workers.push_back(caf::actor_cast<worker_handle>(actor));
    else
      peers.push_back(caf::actor_cast<peer_handle>(actor));
  }

  void host_node(const config::node& spec, const host_options& given) const {
    try {
      forwarder->ended(run_node(*plan_, {spec}, given), nullptr);
    } catch (const config::error& mistake) {
      forwarder->ended({run_status::failed, mistake.what()},
                       std::make_exception_ptr(setup_error(mistake.what())));
    } catch (const std::exception& failure) {
      forwarder->ended({run_status::failed, explained(failure)},
                       std::make_exception_ptr(run_error(explained(failure))));
    }
  }

  std::shared_ptr<plan> plan_;
  std::shared_ptr<std::atomic<bool>> is_stopping_ = std::make_shared<std::atomic<bool>>();
  std::thread host_;

public:
  bool awaits_model; ///< The server starts only once workers have described their model.
  std::shared_ptr<event_forwarder> forwarder;
  std::vector<server_handle> servers;
  std::vector<worker_handle> workers;
  std::vector<peer_handle> peers;
};

embedded_node::embedded_node(std::unique_ptr<state> own) : state_(std::move(own)) {}

embedded_node::embedded_node(embedded_node&&) noexcept = default;

embedded_node::~embedded_node() = default;

const std::vector<server_handle>& embedded_node::servers() const {
  return state_->servers;
}

const std::vector<worker_handle>& embedded_node::workers() const {
  return state_->workers;
}

const std::vector<peer_handle>& embedded_node::peers() const {
  return state_->peers;
}

std::optional<run_end> embedded_node::wait_for(std::chrono::nanoseconds limit) const {
  return state_->forwarder->await_end(limit);
}

embedded_node spawn_node(caf::actor_system& system, const cluster_source& cluster,
                         const std::string& name) {
  start_logging(cluster.quiet);
  auto own = with_setup_errors(
      [&] { return std::make_unique<embedded_node::state>(system, options_of(cluster), name); });
  if (!own->awaits_model)
    own->forwarder->await_start();
  return embedded_node(std::move(own));
}

} // namespace starling
