#pragma once

#include <starling/runtime/storage/checkpoints/checkpoint_store.hpp>

namespace starling {

/// Where a server's or peer's checkpoints are, in the results of a run.
std::filesystem::path checkpoint_folder(const config::cluster& cluster, int server);

/// The external model that the checkpoints in the run's folder are of, if there are any.
std::optional<model_description> checkpointed_model(const config::cluster& cluster);

/// The checkpoints of the servers or peers that a process hosts.
class owner_checkpoints {
public:
  owner_checkpoints(const plan& run, const std::vector<config::node>& hosted,
                    std::shared_ptr<node_store> node);

  /// Loads the newest of each server, and returns the furthest on of those. Servers that trust each
  /// other all take the furthest that is in the folder, whoever wrote it. Throws as
  /// `checkpoint_store::load` does.
  std::optional<saved_state> resume();

  /// What a server starts from: at first what `resume` found, and after a planned crash its newest.
  std::optional<saved_state> take(int server);

  /// The newest whole checkpoint of any server in the run's folder, if it is past `step`.
  std::optional<saved_state> newer_than(int64_t step) const;

  void save(int server, saved_state state) { servers_.at(server).store.save(std::move(state)); }

private:
  struct registry {
    registry(std::filesystem::path folder, const plan& run, std::shared_ptr<node_store> node)
        : store(std::move(folder), lasting_facts(run), std::move(node)) {}

    checkpoint_store store;
    std::optional<saved_state> resumed;
    bool has_started = false;
  };

  const plan& plan_;
  std::shared_ptr<node_store> node_;
  std::map<int, registry> servers_;
};

} // namespace starling
