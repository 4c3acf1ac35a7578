#include <sstream>

#include <poll.h>

#include <starling/runtime/node/launch/supervised.hpp>
#include <starling/runtime/system/fork_guard.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>

namespace starling {

parent_process::parent_process(const std::string& ports) {
  std::istringstream in(ports);
  for (uint16_t port = 0; in >> port; in.ignore())
    ports_.push_back(port);
}

file_descriptor parent_process::take_listener() const {
  file_descriptor listener(supervised_listener);
  if (std::ranges::count(ports_, wire::port_of(listener)) == 0) {
    listener.release();
    throw std::runtime_error(
        "this node's port has not reached it from `starling run`; let the command be your script "
        "itself, not a launcher that closes its files, and join only once");
  }
  keep_from_forks(listener.get());
  return listener;
}

const std::vector<worker_gone>& parent_process::notices() {
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  while (!has_died_ && poll(&input, 1, 0) > 0) {
    std::array<char, 4096> block{};
    const ssize_t count = read(STDIN_FILENO, block.data(), block.size());
    has_died_ = count <= 0;
    unread_.append(block.data(), static_cast<size_t>(std::max<ssize_t>(count, 0)));
  }
  for (size_t end = unread_.find('\n'); end != unread_.npos; end = unread_.find('\n')) {
    const auto line = unread_.substr(0, end);
    auto reason = line.substr(line.find(' ') + 1);
    if (line.starts_with(failure_notice))
      end_ = {.status = run_status::failed, .reason = std::move(reason)};
    else
      notices_.push_back({.rank = std::stoi(line), .reason = std::move(reason)});
    unread_.erase(0, end + 1);
  }
  if (has_died_ && !end_)
    end_ = {.status = run_status::interrupted};
  return notices_;
}

} // namespace starling
