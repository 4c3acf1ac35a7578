// `starling run` and `starling node`: from the options to this process's part of the cluster.

#include <charconv>

#include <sched.h>
#include <sys/resource.h>

#include <spdlog/spdlog.h>

#include <starling/config/text.hpp>
#include <starling/runtime/output/recorder.hpp>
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
int settle_threads(plan& run, int trainers) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  auto& threads = run.cluster.run.threads;
  if (!threads) {
    threads = std::max(1, CPU_COUNT(&cores) / std::max(1, trainers));
    run.file.table("run").per_node().record("threads", *threads);
  }
  set_trainer_threads(static_cast<int>(*threads));
  return static_cast<int>(*threads);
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

config::address server_address(const plan& run, const options& given) {
  if (given.supervised_port)
    return {.host = "127.0.0.1", .port = *given.supervised_port};
  const auto& hub = run.server_node();
  if (!hub.reach_at)
    throw run.file.error_at(hub.table + ".address",
                            R"(is missing; the other nodes must know where the server is, so add )"
                            R"(address = "host:port")");
  return *hub.reach_at;
}

std::vector<file_descriptor> open_listeners(const config::node& self, const options& given) {
  std::vector<file_descriptor> listeners;
  if (given.supervised_port) {
    listeners.emplace_back(supervised_listener);
    return listeners;
  }
  const auto where = self.listen_at.value_or(self.reach_at.value());
  listeners = wire::listen_on(where);
  spdlog::info("node {} listens on {}{}", self.name, to_string(where),
               wire::is_loopback(where) ? ", which only this machine can reach" : "");
  return listeners;
}

/// A failure to start is a failed run too, and leaves its summary.
template <class Start>
int with_summary_on_failure(const run_folder& folder, bool writes_results, Start start) {
  try {
    return start();
  } catch (const std::exception& failure) {
    if (writes_results && !exists(folder.summary()))
      record_failure(folder, failure.what());
    throw;
  }
}

void describe(const plan& run, const std::string& how) {
  spdlog::info("training {} parameters for {} steps on {} workers, {}",
               grouped(static_cast<int64_t>(sizes_of(run.tensors).parameters)),
               grouped(run.training.steps), run.cluster.workers(), how);
}

} // namespace

plan load_plan(const options& given) {
  auto file = config::document::read(given.file);
  for (const auto& assignment : given.assignments)
    file.set(assignment);
  if (given.out)
    file.set("run.out=" + config::to_toml(*given.out));
  return make_plan(std::move(file));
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
  const int threads = settle_threads(run, run.cluster.workers());
  for (const auto& spec : run.cluster.nodes)
    run.place(spec); // A missing GPU is reported once, and before any result is moved.
  if (given.processes) {
    // Any objection to the folder is raised here, once; the server's process then takes it over.
    (void)run_folder(run.cluster.run.out, run.server_node(), given.overwrite);
    describe(run, fmt::format("in {} processes", run.cluster.nodes.size()));
    return supervise(run, given, threads);
  }
  const run_folder folder(run.cluster.run.out, run.server_node(), given.overwrite);
  copy_log_to(folder.log());
  describe(run, "in one process");
  return with_summary_on_failure(
      folder, true, [&] { return host(run, {.hosted = run.cluster.nodes}, folder, given); });
}

int node_command(const options& given) {
  catch_signals(given.supervised_port.has_value());
  allow_many_sockets();
  auto run = load_plan(given);
  const auto self = given.name ? run.node_named(*given.name) : node_at_launcher_rank(run);
  settle_threads(run, self.workers.count);
  run.place(self);
  node_role part{.hosted = {self}};
  const bool is_hub = self.servers.count > 0;
  const bool is_alone = run.cluster.nodes.size() == 1;
  if (!is_alone)
    part.server_address = server_address(run, given);
  if (is_hub && !is_alone && !given.supervised_port)
    if (const auto objection = objection_to_listening(run, self))
      throw config::error(*objection);
  const run_folder folder(run.cluster.run.out, self, given.overwrite);
  copy_log_to(folder.log());
  return with_summary_on_failure(folder, is_hub, [&] {
    if (is_hub && !is_alone)
      part.listeners = open_listeners(self, given);
    if (!is_hub && part.server_address)
      spdlog::info("node {} dials {}, for up to {}", self.name, to_string(*part.server_address),
                   config::to_string(run.cluster.network.join_timeout));
    return host(run, std::move(part), folder, given);
  });
}

} // namespace starling::cli
