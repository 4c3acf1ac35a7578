#include <starling/runtime/node/admin/admin_service.hpp>
#include <starling/runtime/node/admin/metrics_server.hpp>
#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/node/session/real_time.hpp>
#include <starling/runtime/node/session/session.hpp>

namespace starling {
namespace {

class real_time : public engine {
public:
  real_time(const session_setup& setup, node_role part) : setup_(setup), part_(std::move(part)) {}

  void configure(monitor::settings& watching) override {
    const auto& run = setup_.run;
    watching.clock = [] { return std::chrono::steady_clock::now().time_since_epoch(); };
    watching.checkpoint_every = checkpoint_interval::of_process(
        run, setup_.is_local_run() || run.is_on_one_machine() ? run.cluster.nodes : setup_.hosted);
    const auto* owner = setup_.first_owner();
    if (owner == nullptr)
      return;
    admin_ = std::make_shared<admin_service>(run, setup_.hosted, setup_.is_local_run(), part_.gate);
    part_.answer = std::bind_front(&admin_service::answer, admin_);
    watching.on_status = [admin = admin_](const status_report& news) { admin->board.note(news); };
    if (!setup_.is_local_run() || owner->owners().first == 0) // A machine has the port only once.
      metrics_ = serve_metrics(run, admin_->board, setup_.folder.is_shared());
  }

  const local_actors& start(std::shared_ptr<observer> host, checkpoint_source saved) override {
    part_.loop = setup_.given.loop;
    part_.identity = setup_.folder.store()->identity();
    auto& system = setup_.given.system != nullptr ? *setup_.given.system : system_.emplace().get();
    return node_.emplace(system, setup_.run, std::move(part_), std::move(host), std::move(saved))
        .actors();
  }

  std::optional<progress_item> advance(monitor& reports) override {
    return reports.next(std::chrono::milliseconds(50));
  }

  duration checkpoint_cost(const saved_state& /*state*/, duration measured) const override {
    return measured;
  }

  devices_by_node devices() const override { return node_.value().devices(); }

  admin_service* admin() const override { return admin_.get(); }

  std::optional<std::string> refusal_by_others() const override {
    const auto status = node_.value().dialling();
    if (status.is_name_taken)
      throw name_taken(status.failure);
    return status.is_refused ? std::optional(status.failure) : std::nullopt;
  }

  std::string dial_failures() const override {
    const auto status = node_.value().dialling();
    return status.is_refused ? "" : status.failure;
  }

private:
  const session_setup& setup_;
  node_role part_;
  std::shared_ptr<admin_service> admin_;
  std::unique_ptr<metrics_server> metrics_;
  std::optional<own_actor_system> system_;
  std::optional<running_node> node_;
};

} // namespace

ending run_in_real_time(const plan& run, node_role part, run_folder& folder,
                        const host_options& given, bool joins_live_run) {
  const session_setup setup{run, part.hosted, folder, given, joins_live_run};
  return run_session(setup, std::make_unique<real_time>(setup, std::move(part)));
}

} // namespace starling
