#pragma once

#include <starling/runtime/node/hosting/options.hpp>
#include <starling/runtime/node/session/engine.hpp>

namespace starling {

/// A process's part in a run.
struct session_setup {
  const plan& run;
  std::vector<config::node> hosted; ///< One node of the file, or all of them.
  run_folder& folder;
  const host_options& given;
  bool joins_live_run = false; ///< Another server or peer is already at work in the same folder.

  /// Whether one command runs every node on this machine, in this process or in several. They then
  /// share a terminal and a folder, and do not use the file's addresses.
  bool is_local_run() const {
    return hosted.size() == run.cluster.nodes.size() || given.deployed->is_local_run();
  }

  /// The first of the hosted nodes that has servers or peers, or null.
  const config::node* first_owner() const {
    const auto found = std::ranges::find_if(
        hosted, [](const config::node& spec) { return spec.owners().count > 0; });
    return found != hosted.end() ? &*found : nullptr;
  }
};

/// Runs the process's actors until they end. Meanwhile the calling thread does all that an actor
/// must not wait for: it evaluates, logs, saves checkpoints and writes the results. Throws
/// `name_taken` if a server knows another process under this node's name.
ending run_session(const session_setup& setup, std::unique_ptr<engine> runner);

} // namespace starling
