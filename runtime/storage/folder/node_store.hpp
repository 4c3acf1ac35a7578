#pragma once

#include <filesystem>
#include <memory>

#include <starling/config/cluster.hpp>
#include <starling/runtime/storage/folder/file_lock.hpp>
#include <starling/runtime/system/run_identity.hpp>

namespace starling {

/// Digests of an application's code and arguments, by the name that an error message gives each.
using script_digests = std::map<std::string, std::string>;

/// Says which run and which script a node's saved state belongs to. Thread-safe.
class node_store {
public:
  /// `places` are the other nodes of its `count` group, which this machine may have been before.
  node_store(std::filesystem::path root, config::node self, int liars, script_digests script = {},
             std::vector<config::node> places = {});

  /// The run's id. Call it before any state is saved or loaded: it first fetches what this machine
  /// has saved for this run in another of its `places`. Throws `std::runtime_error`.
  run_id run();

  const std::shared_ptr<run_identity>& identity() const { return identity_; }
  const script_digests& script() const { return script_; }

private:
  void take_over_from(const config::node& earlier) const;

  std::filesystem::path root_;
  config::node self_;
  script_digests script_;
  std::vector<config::node> places_;
  std::shared_ptr<run_identity> identity_;
  std::mutex mutex_;
  std::optional<run_id> prepared_for_;
};

/// Moves to the front the nodes that have run in this folder before, the most recent first.
void prefer_own_places(const std::filesystem::path& root, std::vector<config::node>& candidates);

/// All servers or peers that share a folder propose the id that is recorded there.
void record_run_id(const std::filesystem::path& root, run_id id);
std::optional<run_id> recorded_run_id(const std::filesystem::path& root);

/// While a process has the turn, no other enters or leaves the folder.
file_lock take_turn(const std::filesystem::path& root);

} // namespace starling
