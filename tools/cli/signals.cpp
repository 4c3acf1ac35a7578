#include <atomic>
#include <csignal>
#include <thread>

#include <starling/runtime/system/shortage.hpp>
#include <starling/tools/cli/commands.hpp>
#include <starling/tools/cli/signals.hpp>

namespace starling::cli {
namespace {

std::atomic<int> first_signal = 0;

bool is_ignored(int number) {
  struct sigaction action{};
  sigaction(number, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

} // namespace

void catch_signals(bool supervised) {
  (void)std::signal(SIGPIPE, SIG_IGN); // `starling run … | head` must still save its model.
  sigset_t caught;
  sigemptyset(&caught);
  sigaddset(&caught, SIGTERM);
  if (!supervised) { // A child inherits these two as blocked, and so never sees them.
    sigaddset(&caught, SIGINT);
    if (!is_ignored(SIGHUP)) // As under nohup.
      sigaddset(&caught, SIGHUP);
  }
  pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  std::thread([caught] {
    int number = 0;
    sigwait(&caught, &number);
    first_signal = number;
    // Launchers often send one signal twice, to the process and to its group.
    const auto patience_ends = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    while (sigwait(&caught, &number) == 0)
      if (std::chrono::steady_clock::now() > patience_ends)
        std::_Exit(exit_interrupted);
  }).detach();
}

std::optional<stop_request> signalled_stop() {
  if (first_signal == 0)
    return std::nullopt;
  return stop_request{.may_be_back = first_signal == SIGTERM};
}

void exit_within(duration limit, int code) {
  try {
    start_thread([=] {
      std::this_thread::sleep_for(limit);
      std::_Exit(code);
    }).detach();
  } catch (const shortage&) {
    std::_Exit(code); // All is saved, and only the actors' farewells are lost.
  }
}

} // namespace starling::cli
