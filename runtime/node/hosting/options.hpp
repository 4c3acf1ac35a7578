#pragma once

#include <starling/runtime/node/hosting/node.hpp>
#include <starling/runtime/node/launch/supervised.hpp>
#include <starling/runtime/storage/folder/run_folder.hpp>

namespace starling {

struct stop_request {
  ending end{.status = run_status::interrupted};
  /// It takes a machine away, not the run: the workers wait for its server to be resumed.
  bool may_be_back = false;
};

/// An application's view of the node that it hosts. It is called from any thread, and must not
/// wait.
class node_watcher {
public:
  virtual ~node_watcher() = default;

  virtual void started(const local_actors& actors) = 0;
  virtual void stepped(const update_record& update, const weights& snapshot) = 0;
  virtual void happened(const event& news) = 0;
};

/// How a process is to take part in a run, be it the `starling` command or an application.
struct host_options {
  std::string file;
  std::optional<std::string> text;      ///< In place of that file's.
  std::vector<std::string> assignments; ///< Of --set.
  std::optional<std::string> out;
  std::optional<std::string> spare_out; ///< Unless `out` or the file gives one.
  std::optional<std::string> name;
  bool quiet = false;
  bool overwrite = false;
  bool resume = false;
  bool resumes_if_unfinished = false;
  script_digests script; ///< If so, an application's loop resumes only while these are the same.
  bool prints_the_end = false; ///< An application tells of it in its own way.
  bool simulated = false;
  bool joins_live_run = false;            ///< Another server is at work in the same folder.
  std::shared_ptr<parent_process> parent; ///< For a child of `starling run`.
  std::optional<application_loop> loop;
  brought_task brought;
  caf::actor_system* system = nullptr; ///< An application's, in place of one of the node's own.
  std::shared_ptr<node_watcher> watcher;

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
