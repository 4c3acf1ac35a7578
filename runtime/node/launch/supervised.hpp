#pragma once

#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/system/file_descriptor.hpp>

// `starling run`, with `--processes` or a command, starts a child for each node.
//
// The parent opens each hub's port and hands it over, so that no other program can take it in
// between. Each child's standard input is a pipe from the parent. Its end means that the parent has
// died, and a server reads from it which workers' processes have, as lines of "RANK REASON". A line
// "fail REASON" ends the run.

namespace starling {

/// The descriptor under which a hub's process finds its listening socket.
constexpr int supervised_listener = 3;

constexpr std::string_view failure_notice = "fail ";

/// A user's command gets in its environment what `starling node` does in its arguments.
namespace supervised_variable {
constexpr auto file = "STARLING_FILE";
constexpr auto out = "STARLING_OUT";
constexpr auto node = "STARLING_NODE";
constexpr auto ports = "STARLING_PORTS";
constexpr auto resume = "STARLING_RESUME";
constexpr auto quiet = "STARLING_QUIET";
} // namespace supervised_variable

/// A child's view of its supervisor. Nothing here waits.
class parent_process {
public:
  /// The loopback port of each hub, with commas between them.
  explicit parent_process(const std::string& ports);

  uint16_t port_of_hub(size_t index) const { return ports_.at(index); }
  /// Throws `std::runtime_error` if it has not been passed on to this process.
  file_descriptor take_listener() const;

  /// All so far, in order.
  const std::vector<worker_gone>& notices();
  /// How the run is to end, if the notices so far say so, or the parent has died.
  const std::optional<ending>& end() const { return end_; }

private:
  std::vector<uint16_t> ports_;
  std::string unread_;
  std::vector<worker_gone> notices_;
  bool has_died_ = false;
  std::optional<ending> end_;
};

} // namespace starling
