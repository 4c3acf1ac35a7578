#pragma once

#include <starling/runtime/hosting/parent_process.hpp>
#include <starling/runtime/node.hpp>
#include <starling/runtime/output/run_folder.hpp>

namespace starling {

struct stop_request {
  ending end{.status = run_status::interrupted};
  /// It takes a machine away, not the run: the workers wait for its server to be resumed.
  bool may_be_back = false;
};

/// How a process is to take part in a run, be it the `starling` command or an application.
struct host_options {
  std::string file;
  std::vector<std::string> assignments; ///< Of --set.
  std::optional<std::string> out;
  std::optional<std::string> name;
  bool quiet = false;
  bool overwrite = false;
  bool resume = false;
  bool simulated = false;
  bool joins_live_run = false;            ///< Another server is at work in the same folder.
  std::shared_ptr<parent_process> parent; ///< For a child of `starling run`.
  std::optional<application_loop> loop;

  /// Is asked often, and must not wait.
  std::function<std::optional<stop_request>()> stop_requested;
  /// Is called when all is saved, before the actors are shut down.
  std::function<void(const ending&)> on_end = [](const ending& /*end*/) {};

  bool is_supervised() const { return parent != nullptr; }

  earlier_results policy() const {
    if (resume)
      return earlier_results::resume;
    return overwrite ? earlier_results::overwrite : earlier_results::keep;
  }
};

} // namespace starling
