// `starling run`, `simulate` and `node`: from the options to this process's part of the cluster.

#include <charconv>

#include <sched.h>
#include <sys/resource.h>

#include <spdlog/spdlog.h>

#include <starling/actors/compression/soundness.hpp>
#include <starling/actors/faults/tolerance.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/output/recorder.hpp>
#include <starling/runtime/output/shared_results.hpp>
#include <starling/runtime/wire/sockets.hpp>
#include <starling/tools/cli/console.hpp>
#include <starling/tools/cli/host.hpp>
#include <starling/tools/cli/signals.hpp>
#include <starling/tools/cli/supervisor.hpp>

namespace starling::cli {
namespace {

/// A server has a socket for each node, and the usual soft limit is 1,024.
void allow_many_sockets() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

/// Shares out the cores among so many trainers, unless the file says how many threads each gets.
void settle_threads(plan& run, int trainers) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  auto& threads = run.cluster.run.threads;
  if (!threads) {
    threads = std::max(1, CPU_COUNT(&cores) / std::max(1, trainers));
    run.file.table("run").per_node().record("threads", *threads);
  }
  configure_libtorch(static_cast<int>(*threads));
}

/// How many trainers a node shares this machine with, its own included.
int trainers_beside(const plan& run, const config::node& self) {
  const auto hub = run.hubs().front().reach_at;
  const bool is_one_machine =
      hub && (hub->host == "localhost" || hub->host == "::1" || hub->host.starts_with("127."));
  return is_one_machine ? run.cluster.trainers() : self.trainers().count;
}

const config::node& node_at_launcher_rank(const plan& run) {
  for (const char* variable : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}) {
    const char* value = std::getenv(variable); // NOLINT(concurrency-mt-unsafe): nothing sets any.
    if (value == nullptr)
      continue;
    const std::string_view text = value;
    size_t rank = 0;
    const auto [rest, status] = std::from_chars(text.begin(), text.end(), rank);
    if (status != std::errc{} || rest != text.end() || rank >= run.cluster.nodes.size())
      throw config::error(fmt::format(
          "{}={}: {} has the nodes 0 to {}; launch one process for each, or give --name", variable,
          config::printable(text), run.file.file().string(), run.cluster.nodes.size() - 1));
    return run.cluster.nodes[rank];
  }
  throw config::error("no launcher has set a rank; say which node to run with --name, such as " +
                      run.cluster.nodes[0].name);
}

std::map<std::string, config::address> server_addresses(const plan& run, const options& given) {
  std::map<std::string, config::address> addresses;
  for (const auto& hub : run.hubs()) {
    if (!given.is_supervised() && !hub.reach_at)
      throw run.file.error_at(
          hub.table + ".address",
          fmt::format(
              R"(is missing; the other nodes must know where {}, so add address = "host:port"{})",
              run.gossip ? "its peers are" : "the server is",
              hub.group.empty() ? "" : ", in a table for each node"));
    addresses.emplace(
        hub.name, given.is_supervised()
                      ? config::address{"127.0.0.1", given.supervised_ports.at(addresses.size())}
                      : hub.reach_at.value());
  }
  return addresses;
}

std::vector<file_descriptor> open_listeners(const config::node& self, const options& given) {
  std::vector<file_descriptor> listeners;
  if (given.is_supervised()) {
    listeners.emplace_back(supervised_listener);
    return listeners;
  }
  const auto where = self.listen_at.value_or(self.reach_at.value());
  listeners = wire::listen_on(where);
  spdlog::info("node {} listens on {}{}", self.name, to_string(where),
               wire::is_loopback(where) ? ", which only this machine can reach" : "");
  return listeners;
}

/// Makes `folder` ready for the results of `hubs`, once it is sure that the run may use it.
/// Returns whether another server has done so.
bool prepare_results(const plan& run, const std::vector<config::node>& hubs, run_folder& folder,
                     const options& given) {
  return folder.enter([&] {
    if (given.is_supervised())
      return;
    folder.check_free(given.policy(), run.file.file());
    if (given.resume) // A checkpoint that does not fit is refused while the results are untouched.
      owner_checkpoints(run, hubs).resume();
    folder.make_way(given.policy());
    if (!folder.has_foreign_settings()) // Else it is the very file that is being run.
      write_text_file(folder.settings(), settings_text(run));
  });
}

int run_hub(const plan& run, const config::node& self, options given) {
  node_role part{.hosted = {self}};
  const bool is_alone = run.cluster.nodes.size() == 1;
  if (!is_alone)
    part.addresses = server_addresses(run, given);
  if (!is_alone && !given.is_supervised())
    if (const auto objection = objection_to_listening(run, self))
      throw config::error(*objection);
  run_folder folder(run.cluster, {self});
  copy_log_to(folder.log());
  // Its neighbours have gone, so it could only replace their result with a lesser one.
  if (run.gossip && given.resume && !is_alone &&
      has_finished(folder.summary(), run.training.steps)) {
    spdlog::info("the run in {} has finished already", folder.root().string());
    return exit_finished;
  }
  try {
    if (!is_alone)
      part.listeners = open_listeners(self, given);
  } catch (const std::runtime_error& failure) {
    record_failure(folder, failure.what());
    throw;
  }
  given.joins_live_run = prepare_results(run, {self}, folder, given);
  return host(run, std::move(part), folder, given);
}

int run_workers(const plan& run, const config::node& self, const options& given) {
  const auto addresses = server_addresses(run, given);
  run_folder folder(run.cluster, {self});
  copy_log_to(folder.log());
  for (const auto& [name, where] : addresses)
    spdlog::info("node {} dials {}, for up to {}", self.name, to_string(where),
                 config::to_string(run.cluster.network.join_timeout));
  return host(run, {.hosted = {self}, .addresses = addresses}, folder, given);
}

void warn_of_weak_points(const plan& run) {
  const auto warn = [&](const std::string& key, const std::string& text) {
    spdlog::warn("{}", run.file.error_at(key, text).what());
  };
  const auto& guard = run.training.guard;
  if (const auto reason = why_not_tolerated(run.faults, run.cluster, guard))
    warn("fault", "this is more than the cluster tolerates: " + *reason);
  if (guard.faulty() > 0 && !guard.rule().is_robust())
    warn("aggregation.byzantine", R"(one liar can ruin the mean; add rule = "trimmed_mean")");
  if (run.gossip && run.cluster.has_rounds() && !guard.is_on())
    warn("gossip.algorithm",
         R"(resists no liar yet; add rule = "trimmed_mean" and byzantine = 1 under [aggregation])");
  if (guard.faulty() == 0 && guard.rule().is_robust())
    warn("aggregation.rule", "expects no liar; say how many there may be, as in byzantine = 1");
  if (const int needed = guard.rows_needed() + guard.faulty(); run.cluster.workers_asked() < needed)
    warn("aggregation.quorum",
         fmt::format("liars can stop the run by staying silent, since the rule needs {} gradients; "
                     "use {} workers",
                     guard.rows_needed(), needed));
  for (const auto& [key, text] : cautions_about(run.cluster, guard, *run.training.make_rule(),
                                                sizes_of(run.tensors).parameters))
    warn(key, text);
}

void describe(const plan& run, const std::string& how) {
  spdlog::info("training {} parameters for {} steps on {} {}, {}",
               grouped(static_cast<int64_t>(sizes_of(run.tensors).parameters)),
               grouped(run.training.steps), run.cluster.trainers(),
               run.gossip ? "peers" : "workers", how);
}

} // namespace

plan load_plan(const options& given) {
  auto file = config::document::read(given.file);
  for (const auto& assignment : given.assignments)
    file.set(assignment);
  if (given.out)
    file.set("run.out=" + config::to_toml(*given.out));
  auto run = make_plan(std::move(file));
  if (!given.is_supervised())
    warn_of_weak_points(run);
  return run;
}

std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec) {
  const auto& where = spec.listen_at ? spec.listen_at : spec.reach_at;
  if (!where || run.cluster.network.insecure)
    return std::nullopt;
  const auto key = spec.table + (spec.listen_at ? ".listen" : ".address");
  try {
    if (wire::is_loopback(*where))
      return std::nullopt;
  } catch (const std::runtime_error& failure) {
    return run.file.error_at(key, fmt::format("{}; correct the name", failure.what()));
  }
  return run.file.error_at(key,
                           "other machines can reach this port, and whoever does can read and "
                           "poison the model; on a network that you trust, allow it with "
                           "`insecure = true` under [network]");
}

int run_command(const options& given) {
  catch_signals(false);
  allow_many_sockets();
  auto run = load_plan(given);
  const auto hubs = run.hubs();
  // A simulation's bits must not depend on how many cores there are.
  settle_threads(run, given.simulated ? std::numeric_limits<int>::max() : run.cluster.trainers());
  for (const auto& spec : given.simulated ? std::vector{hubs.front()} : run.cluster.nodes)
    run.place(spec); // A missing GPU is reported once, and before any result is moved.
  std::optional<run_folder> folder(std::in_place, run.cluster, hubs);
  copy_log_to(folder->log());
  prepare_results(run, hubs, *folder, given);
  if (!given.processes) {
    describe(run, given.simulated ? "in virtual time" : "in one process");
    return host(run, {.hosted = run.cluster.nodes}, *folder, given);
  }
  describe(run, fmt::format("in {} processes", run.cluster.nodes.size()));
  // The children read this, since the user's file may change meanwhile, or be a pipe.
  const auto settings = absolute(folder->own() / "cluster.toml");
  write_text_file(settings, settings_text(run));
  folder.reset(); // The servers' processes take it over.
  return supervise(run, settings, given);
}

int node_command(const options& given) {
  catch_signals(given.is_supervised());
  allow_many_sockets();
  auto run = load_plan(given);
  const auto candidates =
      given.name ? run.nodes_named(*given.name) : std::vector{node_at_launcher_rank(run)};
  const auto& first = candidates.front();
  settle_threads(run, trainers_beside(run, first));
  run.place(first);
  if (first.owners().count > 0)
    return run_hub(run, first, given);
  // The server's node decides who holds a name, so a free place is found by asking for each.
  for (const auto& self : candidates) {
    try {
      return run_workers(run, self, given);
    } catch (const name_taken& refusal) {
      if (candidates.size() == 1)
        throw std::runtime_error(refusal.what());
    }
  }
  throw std::runtime_error(
      fmt::format("all {} nodes of {} are running already; stop one or, if one is frozen and locks "
                  "its folder, choose another --out",
                  candidates.size(), first.group));
}

} // namespace starling::cli
