#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/launch/loading.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/tools/cli/commands.hpp>
#include <starling/tools/cli/enrolment.hpp>

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread has been started yet.

namespace starling::cli {
namespace {

constexpr auto token_variable = "STARLING_INVITE";

/// Also wipes it from the environment, which a script may well log, and which `ps e` shows.
std::optional<wire::token> take_token() {
  char* given = std::getenv(token_variable);
  const std::string text = given != nullptr ? given : "";
  if (given != nullptr)
    std::memset(given, 0, text.size());
  unsetenv(token_variable);
  try {
    return text.empty() ? std::nullopt : std::optional(wire::token::decode(text));
  } catch (const config::error& flaw) {
    throw config::error(fmt::format("{}: {}", token_variable, flaw.what()));
  }
}

/// The run's own limit is known only once it has answered.
duration patience_of(const options& given) {
  config::document own("", "--set");
  for (const auto& assignment : given.source.assignments)
    if (config::lower_case(assignment).starts_with("network.join_timeout"))
      own.set(assignment);
  return own.table("network").get("join_timeout", config::time_span{},
                                  config::network_table{}.join_timeout);
}

void check_command_suits(const options& given) {
  const auto file = load_file(given.source);
  const bool is_external = file.says("model.kind", "external");
  if (is_external && given.command.empty())
    throw config::error(
        "the run's model is in a script; name yours, as in `starling join -- python train.py`");
  if (!is_external && !given.command.empty())
    throw config::error("the run's model is built in; leave out the command after --");
}

/// This process stays, to hold the identity's lock, but is as thin as it can be: it passes on
/// signals and the exit status, and the command dies with it.
int run_script(std::vector<std::string> command) {
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  sigset_t caught;
  sigset_t before;
  sigemptyset(&caught);
  for (const int number : {SIGCHLD, SIGTERM, SIGINT, SIGHUP})
    sigaddset(&caught, number);
  (void)std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &caught, &before);
  const pid_t parent = getpid();
  const pid_t script = fork();
  if (script < 0)
    throw std::system_error(errno, std::generic_category(), "cannot start the command");
  if (script == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    if (getppid() == parent)
      execvp(words.front(), words.data());
    logger().error("cannot run `{}`: {}; after --, give a command such as `python train.py`",
                   config::printable(command.front()), std::generic_category().message(errno));
    std::_Exit(exit_usage);
  }
  int status = 0;
  for (siginfo_t sent{}; waitpid(script, &status, WNOHANG) != script;)
    // What the terminal sends reaches the script too.
    if (const int number = sigwaitinfo(&caught, &sent);
        number > 0 && number != SIGCHLD && sent.si_code != SI_KERNEL)
      kill(script, number);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

} // namespace

int join_command(options given, const join_options& wanted) {
  const auto token = take_token();
  const auto address = wanted.address ? config::parse_address(*wanted.address) : std::nullopt;
  if (wanted.address && !address)
    throw config::error(R"(--address: expected "host:port", such as 203.0.113.7:7400)");
  const std::filesystem::path out = given.source.out.value_or("runs/joined");
  auto folder = enrol(out, token, patience_of(given));
  auto& own = folder.member;
  own.out = absolute(out);
  own.assignments = std::exchange(given.source.assignments, {});
  own.is_quiet = given.quiet;
  if (address)
    own.addresses[own.node] = *address;
  own.write(folder.path);
  logger().info("this is node {}; its identity is in {}", own.node, folder.path.string());
  act_as_member(given, folder.path);
  check_command_suits(given);
  if (given.command.empty())
    return node_command(std::move(given));
  setenv(membership_variable, folder.path.c_str(), 1);
  return run_script(given.command);
}

} // namespace starling::cli

// NOLINTEND(concurrency-mt-unsafe)
