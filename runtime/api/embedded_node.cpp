#include <atomic>
#include <cmath>
#include <condition_variable>
#include <thread>

#include <caf/actor_system.hpp>
#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/runtime/api/handle_actor.hpp>
#include <starling/runtime/api/source.hpp>
#include <starling/runtime/node/hosting/launch.hpp>
#include <starling/runtime/node/hosting/threads.hpp>
#include <starling/runtime/node/plan/loading.hpp>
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

/// Passes what the node does on to the fronts, and to whoever waits for it.
class front_office : public node_watcher {
public:
  struct line {
    caf::actor front;
    std::shared_ptr<model_slot> newest = std::make_shared<model_slot>();
  };

  explicit front_office(role owners) : owners_(owners) {}

  void started(const local_actors& actors) override {
    for (const auto& [who, own] : lines)
      caf::anon_send(own.front, attachment{actors.find(who)});
    const std::scoped_lock lock(mutex_);
    has_started_ = true;
    changed_.notify_all();
  }

  void stepped(const update_record& update, const weights& snapshot) override {
    const member who{.kind = owners_, .rank = update.rank};
    const auto& [front, newest] = lines.at(who);
    {
      const std::scoped_lock lock(newest->mutex);
      newest->step = update.step;
      newest->values = snapshot;
    }
    caf::anon_send(front, model_update{to_string(who), update.step, update.lr ? update.loss : NAN});
  }

  void happened(const event& news) override { tell_all(published(news)); }

  void ended(const ending& end, std::exception_ptr failure) {
    tell_all(published(end));
    const std::scoped_lock lock(mutex_);
    end_ = published(end);
    failure_ = std::move(failure);
    changed_.notify_all();
  }

  /// Throws what has kept the node from starting.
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

  std::map<member, line> lines; ///< Filled before the node starts.

private:
  void tell_all(const auto& message) const {
    for (const auto& next : lines)
      caf::anon_send(next.second.front, message);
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
        board(std::make_shared<front_office>(plan_->gossip ? role::peer : role::server)) {
    const auto spec = node_to_embed(system, *plan_, name);
    auto& keys = plan_->cluster.run;
    keys.out = absolute(keys.out); // The application may change its folder.
    if (const auto threads = threads_in_application(*plan_, spec))
      configure_libtorch(static_cast<int>(*threads));
    settle_resuming(*plan_, options);
    options.system = &system;
    options.watcher = board;
    options.stop_requested = [flag = is_stopping_] {
      return *flag ? std::optional(stop_request{.may_be_back = true}) : std::nullopt;
    };
    for (const auto who : members_of(spec))
      add_front(system, who);
    host_ = start_thread([this, spec, given = std::move(options)] { host_node(spec, given); });
  }

  state(const state&) = delete;
  state& operator=(const state&) = delete;

  ~state() {
    *is_stopping_ = true;
    host_.join();
    for (const auto& next : board->lines)
      caf::anon_send_exit(next.second.front, caf::exit_reason::user_shutdown);
  }

private:
  void add_front(caf::actor_system& system, member who) {
    auto& [front, newest] = board->lines[who];
    front = spawn_handle_actor(system, who, plan_, newest, [flag = is_stopping_] { *flag = true; });
    if (who.kind == role::server)
      servers.push_back(caf::actor_cast<server_handle>(front));
    else if (who.kind == role::worker)
      workers.push_back(caf::actor_cast<worker_handle>(front));
    else
      peers.push_back(caf::actor_cast<peer_handle>(front));
  }

  void host_node(const config::node& spec, const host_options& given) const {
    try {
      board->ended(run_node(*plan_, {spec}, given), nullptr);
    } catch (const config::error& mistake) {
      board->ended({run_status::failed, mistake.what()},
                   std::make_exception_ptr(setup_error(mistake.what())));
    } catch (const std::exception& failure) {
      board->ended({run_status::failed, explained(failure)},
                   std::make_exception_ptr(run_error(explained(failure))));
    }
  }

  std::shared_ptr<plan> plan_;
  std::shared_ptr<std::atomic<bool>> is_stopping_ = std::make_shared<std::atomic<bool>>();
  std::thread host_;

public:
  bool awaits_model; ///< Its server starts only once workers have described that.
  std::shared_ptr<front_office> board;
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
  return state_->board->await_end(limit);
}

embedded_node spawn_node(caf::actor_system& system, const cluster_source& cluster,
                         const std::string& name) {
  start_logging(cluster.quiet);
  auto own = with_setup_errors(
      [&] { return std::make_unique<embedded_node::state>(system, options_of(cluster), name); });
  if (!own->awaits_model)
    own->board->await_start();
  return embedded_node(std::move(own));
}

} // namespace starling
