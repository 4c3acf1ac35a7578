#include <starling/runtime/node/launch/folder_setup.hpp>
#include <starling/runtime/node/launch/threads.hpp>
#include <starling/runtime/node/session/session.hpp>
#include <starling/runtime/simulation/simulation.hpp>
#include <starling/runtime/simulation/virtual_time.hpp>

namespace starling {
namespace {

/// How far a simulation runs before signals and the progress line get a turn.
constexpr int events_in_slice = 64;

class virtual_time : public engine {
public:
  explicit virtual_time(const plan& run) : plan_(run) {}

  // Virtual time passes quickly, but its checkpoints go to a real disk. So they are frequent only
  // if a planned fault can make a server or peer go back to one.
  void configure(monitor::settings& watching) override {
    const auto& cluster = plan_.cluster;
    const bool may_go_back = std::ranges::any_of(plan_.faults, [&](const fault& next) {
      return cluster.replication.kind == config::replication_kind::failover ||
             (next.kind == fault_kind::crash &&
              std::cmp_less(count_of(role::worker, next.targets), next.targets.size()));
    });
    watching.checkpoint_every = may_go_back || cluster.run.checkpoint_every.is_given()
                                    ? checkpoint_interval::of_process(plan_, cluster.nodes)
                                    : config::interval{.time = checkpoint_interval::longest};
    watching.clock = [this] { return clock_.now(); };
    watching.logs_pushes = cluster.simulation.log_pushes;
  }

  const local_actors& start(std::shared_ptr<observer> host, checkpoint_source saved) override {
    const auto first = plan_.owner_nodes().front(); // All actors share its device.
    device_ = announce(first, plan_.place(first));
    return cluster_.emplace(clock_, plan_, std::move(host), std::move(saved)).actors();
  }

  // The clock stands still while the session deals with an item, so none is ever skipped or late.
  std::optional<progress_item> advance(monitor& reports) override {
    for (int count = 0; count < events_in_slice && !reports.has_reports(); ++count)
      clock_.step();
    return reports.has_reports() ? reports.next({}) : std::nullopt;
  }

  // A model of a disk, since no real clock may decide anything in a simulation.
  duration checkpoint_cost(const saved_state& state, duration /*measured*/) const override {
    constexpr duration to_sync = std::chrono::milliseconds(5);
    constexpr duration for_a_byte = std::chrono::nanoseconds(2); // 500 MB/s.
    duration cost = to_sync;
    for (const auto& [name, values] : state.tensors())
      cost += for_a_byte * static_cast<int64_t>(values.size_bytes());
    return cost;
  }

  devices_by_node devices() const override {
    devices_by_node all;
    for (const auto& spec : plan_.cluster.nodes)
      all.emplace(spec.name, device_);
    return all;
  }

  std::optional<std::string> trace() const override { return cluster_.value().trace(); }

private:
  const plan& plan_;
  wire::device_note device_;
  virtual_system clock_;
  std::optional<simulation> cluster_;
};

} // namespace

// The same file must give the same results, to the byte. So each trainer has one thread however
// many cores there are, and the run's id follows from the settings.
std::unique_ptr<run_folder> prepare_simulation(plan& run, const host_options& given) {
  const auto owners = run.owner_nodes();
  settle_threads(run, std::numeric_limits<int>::max());
  run.place(owners.front()); // A missing GPU is reported before any result is moved.
  auto folder = claim_for_cluster(run);
  folder->store()->identity()->propose(parse_run_id(digest_of_facts(run.facts())).value());
  enter_folder(run, owners, *folder, given);
  return folder;
}

ending run_simulation(const plan& run, run_folder& folder, const host_options& given) {
  return run_session({run, run.cluster.nodes, folder, given}, std::make_unique<virtual_time>(run));
}

} // namespace starling
