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
#include <starling/runtime/wire/sockets.hpp>
#include <starling/tools/cli/signals.hpp>
#include <starling/tools/cli/supervisor.hpp>

namespace starling::cli {
namespace {

using namespace std::chrono_literals;
using clock = std::chrono::steady_clock;

constexpr duration poll_interval = 20ms;
/// For workers to exit by themselves once the server has.
constexpr duration worker_grace = 1500ms;
/// For a server to save its model after a failure, however short `join_timeout` is.
constexpr duration saving_time = 15s;

/// A node's process. It is killed, if need be, when this object goes.
class child {
public:
  child(const config::node& spec, std::vector<std::string> arguments, int listener) : spec_(spec) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot start node " + spec.name);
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
    if (spec.servers.count > 0)
      posix_spawn_file_actions_adddup2(&actions, listener, supervised_listener);
    const int failure = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (failure != 0)
      throw std::system_error(failure, std::generic_category(), "cannot start node " + spec.name);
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
  const config::node& spec_;
  pid_t pid_ = 0;
  file_descriptor input_;
  std::optional<int> status_;
};

std::vector<std::string> arguments_for(const config::node& spec, const plan& run,
                                       const std::filesystem::path& settings, const options& given,
                                       uint16_t port) {
  std::vector<std::string> arguments{std::filesystem::read_symlink("/proc/self/exe"),
                                     "node",
                                     settings,
                                     "--name",
                                     spec.name,
                                     "--supervised",
                                     std::to_string(port),
                                     "--out=" + run.cluster.run.out.string()};
  if (given.resume)
    arguments.emplace_back("--resume");
  if (given.quiet || spec.servers.count == 0)
    arguments.emplace_back("--quiet");
  return arguments;
}

/// Waits for the server's process, passing on Ctrl-C and the deaths of workers. Returns false if it
/// has outlived the failure of all its workers by `patience`, and so must be frozen.
bool watch(child& hub, std::list<child>& workers, duration patience) {
  bool is_needed = hub.spec().workers.count > 0;
  auto deadline = clock::time_point::max();
  for (bool has_passed_on = false; !hub.has_ended(); std::this_thread::sleep_for(poll_interval)) {
    if (is_interrupted() && !std::exchange(has_passed_on, true))
      hub.interrupt();
    if (workers.empty() && !is_needed)
      deadline = std::min(deadline, clock::now() + patience);
    if (clock::now() > deadline)
      return false;
    workers.remove_if([&](child& worker) {
      if (!worker.has_ended())
        return false;
      is_needed |= worker.exit_code() == 0;
      const auto ranks = worker.spec().workers;
      for (int rank = ranks.first; rank < ranks.end() && worker.exit_code() != 0; ++rank)
        hub.tell(fmt::format("{} {}\n", rank, worker.fate()));
      return true;
    });
  }
  return true;
}

} // namespace

int supervise(const plan& run, const std::filesystem::path& settings, const options& given) {
  (void)std::signal(SIGCHLD,
                    SIG_DFL); // If it were inherited as ignored, no child could be awaited.
  auto listeners = wire::listen_on({.host = "127.0.0.1"});
  const auto port = wire::port_of(listeners[0]);
  child hub(run.server_node(), arguments_for(run.server_node(), run, settings, given, port),
            listeners[0].get());
  listeners.clear();
  std::list<child> workers;
  for (const auto& spec : run.cluster.nodes)
    if (spec.servers.count == 0)
      workers.emplace_back(spec, arguments_for(spec, run, settings, given, port), -1);
  const bool is_frozen =
      !watch(hub, workers, std::max(run.cluster.network.join_timeout, saving_time));
  if (is_frozen)
    hub.finish();
  for (const auto& worker : workers)
    worker.interrupt();
  for (const auto deadline = clock::now() + worker_grace;
       !std::ranges::all_of(workers, &child::has_ended) && clock::now() < deadline;)
    std::this_thread::sleep_for(poll_interval);
  if (const auto code = hub.exit_code())
    return *code;
  const auto reason = (is_frozen ? "node " + hub.spec().name + " no longer answers" : hub.fate()) +
                      ", and the run cannot go on without its server";
  record_failure(run_folder(run.cluster.run.out, run.server_node().name), reason);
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
