#include <csignal>
#include <cstring>
#include <list>
#include <thread>
#include <utility>

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <spdlog/spdlog.h>

#include <starling/runtime/output/recorder.hpp>
#include <starling/runtime/output/shared_results.hpp>
#include <starling/runtime/wire/sockets.hpp>
#include <starling/tools/cli/signals.hpp>
#include <starling/tools/cli/supervisor.hpp>

namespace starling::cli {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr duration poll_interval = 20ms;
/// For the other nodes to exit by themselves once the run is over.
constexpr duration worker_grace = 1500ms;
/// For a server to save its model after a failure, however short `join_timeout` is.
constexpr duration saving_time = 15s;

/// A node's process. It is killed, if need be, when this object goes.
class child {
public:
  child(config::node spec, std::vector<std::string> arguments, int listener)
      : spec_(std::move(spec)) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot start node " + spec_.name);
    const file_descriptor its_input(ends[0]);
    input_ = file_descriptor(ends[1]);
    std::vector<char*> argv;
    argv.reserve(arguments.size() + 1);
    for (auto& argument : arguments)
      argv.push_back(argument.data());
    argv.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, its_input.get(), STDIN_FILENO);
    if (spec_.owners().count > 0)
      posix_spawn_file_actions_adddup2(&actions, listener, supervised_listener);
    const int failure = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (failure != 0)
      throw std::system_error(failure, std::generic_category(), "cannot start node " + spec_.name);
  }

  child(const child&) = delete;
  child& operator=(const child&) = delete;

  ~child() { finish(); }

  void finish() {
    if (!status_ && kill(pid_, SIGKILL) == 0)
      waitpid(pid_, &status_.emplace(), 0);
  }

  const config::node& spec() const { return spec_; }

  bool has_ended() {
    int status = 0;
    if (!status_ && waitpid(pid_, &status, WNOHANG) == pid_)
      status_ = status;
    return status_.has_value();
  }

  /// Nothing while it runs, or if a signal killed it.
  std::optional<int> exit_code() const {
    return status_ && WIFEXITED(*status_) ? std::optional(WEXITSTATUS(*status_)) : std::nullopt;
  }

  std::string fate() const {
    if (const auto code = exit_code())
      return fmt::format("node {} exited with status {}", spec_.name, *code);
    const int number = WTERMSIG(status_.value_or(0));
    return fmt::format("node {} was killed by SIG{}{}", spec_.name, sigabbrev_np(number),
                       number == SIGKILL ? ", as happens when memory runs out" : "");
  }

  void interrupt() const {
    if (!status_ && kill(pid_, SIGTERM) == 0)
      kill(pid_, SIGCONT);
  }

  void tell(const std::string& line) const {
    [[maybe_unused]] const auto written = write(input_.get(), line.data(), line.size());
  }

private:
  config::node spec_;
  pid_t pid_ = 0;
  file_descriptor input_;
  std::optional<int> status_;
};

std::vector<std::string> arguments_for(const config::node& spec, const plan& run,
                                       const std::filesystem::path& settings, const options& given,
                                       const std::vector<uint16_t>& ports) {
  std::vector<std::string> arguments{std::filesystem::read_symlink("/proc/self/exe"),
                                     "node",
                                     settings,
                                     "--name",
                                     spec.name,
                                     "--supervised",
                                     fmt::to_string(fmt::join(ports, ",")),
                                     "--out=" + run.cluster.run.out.string()};
  if (given.resume)
    arguments.emplace_back("--resume");
  if (given.quiet || spec.owners().count == 0 ||
      (run.cluster.replication.byzantine > 0 && spec.servers.first > 0))
    arguments.emplace_back("--quiet");
  return arguments;
}

void wait_for(std::list<child>& nodes, duration limit) {
  for (const auto deadline = clock::now() + limit;
       !std::ranges::all_of(nodes, &child::has_ended) && clock::now() < deadline;)
    std::this_thread::sleep_for(poll_interval);
}

void interrupt(const std::list<child>& nodes) {
  for (const auto& node : nodes)
    node.interrupt();
}

/// Tells the servers of the nodes that have died, each once.
void report_deaths(std::list<child>& nodes, const std::list<child>& hubs,
                   std::set<std::string>& dead) {
  for (auto& node : nodes) {
    if (!node.has_ended() || node.exit_code() == 0 || !dead.insert(node.spec().name).second)
      continue;
    const auto ranks = node.spec().workers;
    for (const auto& hub : hubs)
      for (int rank = ranks.first; rank < ranks.end(); ++rank)
        hub.tell(fmt::format("{} {}\n", rank, node.fate()));
  }
}

/// Waits until a server's process has finished the run or all have ended, passing on Ctrl-C and the
/// deaths of workers. Returns false if they have outlived the failure of all workers for long,
/// and so must be frozen.
bool watch(std::list<child>& hubs, std::list<child>& workers, const plan& run) {
  const auto patience = std::max(run.cluster.network.join_timeout, saving_time);
  const auto has_finished = [&](child& hub) {
    return hub.exit_code() == 0 &&
           recorded_status(run.cluster.run.out / "summary.json") == run_status::finished;
  };
  std::set<std::string> dead;
  const auto has_no_workers = [&](const config::node& spec) {
    return spec.trainers().count == 0 || dead.contains(spec.name);
  };
  auto deadline = clock::time_point::max();
  for (bool has_passed_on = false; clock::now() < deadline;
       std::this_thread::sleep_for(poll_interval)) {
    if (is_interrupted() && !std::exchange(has_passed_on, true))
      interrupt(hubs);
    report_deaths(workers, hubs, dead);
    report_deaths(hubs, hubs, dead);
    if (std::ranges::all_of(hubs, &child::has_ended) || std::ranges::any_of(hubs, has_finished))
      return true;
    if (std::ranges::all_of(run.cluster.nodes, has_no_workers))
      deadline = std::min(deadline, clock::now() + patience);
  }
  return false;
}

} // namespace

int supervise(const plan& run, const std::filesystem::path& settings, const options& given) {
  // If it were inherited as ignored, no child could be awaited.
  (void)std::signal(SIGCHLD, SIG_DFL);
  const auto hub_specs = run.hubs();
  std::vector<file_descriptor> listeners;
  std::vector<uint16_t> ports;
  while (ports.size() < hub_specs.size())
    ports.push_back(wire::port_of(
        listeners.emplace_back(std::move(wire::listen_on({.host = "127.0.0.1"}).front()))));
  std::list<child> hubs;
  std::list<child> workers;
  for (const auto& spec : run.cluster.nodes) {
    const bool is_hub = spec.owners().count > 0;
    const auto listener = is_hub ? std::move(listeners.at(hubs.size())) : file_descriptor();
    (is_hub ? hubs : workers)
        .emplace_back(spec, arguments_for(spec, run, settings, given, ports), listener.get());
  }
  const bool is_frozen = !watch(hubs, workers, run);
  interrupt(workers);
  if (!is_frozen) {
    interrupt(hubs);
    wait_for(hubs, saving_time);
  }
  wait_for(workers, worker_grace);
  for (auto& hub : hubs)
    hub.finish();
  run_folder folder(run.cluster, hub_specs);
  publish_best_result(folder); // The last to leave may have been killed.
  if (const auto status = recorded_status(folder.summary()))
    return code_of(*status);
  for (const auto& hub : hubs)
    if (const int code = hub.exit_code().value_or(0); code != 0)
      return code;
  const auto& last = hubs.back();
  const auto reason =
      (is_frozen ? "node " + last.spec().name + " no longer answers" : last.fate()) +
      ", and the run cannot go on without " + (run.gossip ? "any peer" : "a server");
  record_failure(folder, reason);
  throw std::runtime_error(reason);
}

std::vector<worker_gone> parent_process::take_notices() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  while (!has_died_ && poll(&input, 1, 0) > 0) {
    std::array<char, 4096> block{};
    const ssize_t count = read(STDIN_FILENO, block.data(), block.size());
    has_died_ = count <= 0;
    unread_.append(block.data(), static_cast<size_t>(std::max<ssize_t>(count, 0)));
  }
  std::vector<worker_gone> notices;
  for (size_t end = unread_.find('\n'); end != unread_.npos; end = unread_.find('\n')) {
    const auto line = unread_.substr(0, end);
    notices.push_back({.rank = std::stoi(line), .reason = line.substr(line.find(' ') + 1)});
    unread_.erase(0, end + 1);
  }
  return notices;
}

} // namespace starling::cli
