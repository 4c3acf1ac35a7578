#pragma once

#include <starling/actors/interfaces.hpp>
#include <starling/tools/cli/commands.hpp>

// `starling run --processes`: a child `starling node --supervised PORTS` for each node.
//
// The parent opens each server's port and hands it over, so that no other program can take it in
// between. Each child's standard input is a pipe from the parent. Its end means that the parent has
// died, and a server reads from it which workers' processes have, as lines of "RANK REASON".

namespace starling::cli {

/// The descriptor under which a server's process finds its listening socket.
constexpr int supervised_listener = 3;

/// Starts the children and waits for them. It returns the run's exit code and leaves no process.
int supervise(const plan& run, const std::filesystem::path& settings, const options& given);

/// A child's view of its supervisor.
class parent_process {
public:
  /// Never waits.
  std::vector<worker_gone> take_notices();
  bool has_died() const { return has_died_; }

private:
  std::string unread_;
  bool has_died_ = false;
};

} // namespace starling::cli
