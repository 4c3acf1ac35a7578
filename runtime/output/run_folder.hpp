#pragma once

#include <filesystem>
#include <functional>

#include <starling/config/cluster.hpp>
#include <starling/runtime/output/file_lock.hpp>

namespace starling {

/// How Starling's cluster.toml begins, which tells it from a file of the user's.
constexpr std::string_view settings_header = "# The settings in force";

/// Another process is running as this node.
class name_taken : public config::error {
public:
  using config::error::error;
};

/// What to do about results that are in the folder already.
enum class earlier_results : uint8_t { keep, overwrite, resume };

/// A process's hold on the folder that a run writes to. It lasts until this object or its process
/// ends.
class run_folder {
public:
  /// Locks nodes/NAME for each of `nodes`, of which the first is its own. Throws `config::error`.
  run_folder(const config::cluster& cluster, const std::vector<config::node>& nodes);

  /// The processes of several servers may share the folder. This calls `prepare` unless another is
  /// using it already, and otherwise waits until that one has.
  void enter(const std::function<void()>& prepare);

  /// Calls `action` while no other process is in such a call.
  void exclusively(const std::function<void()>& action) const;

  /// Throws `config::error` if a new run would destroy a finished one unasked, or a cluster.toml of
  /// the user's other than `cluster_file`.
  void check_free(earlier_results policy, const std::filesystem::path& cluster_file) const;

  /// Clears the way for new results. Those that are to be kept move to previous/N.
  void make_way(earlier_results policy) const;

  /// Whether cluster.toml is there, and was not written by Starling.
  bool has_foreign_settings() const;

  /// Whether a server that this process does not host may write here too.
  bool has_rivals() const { return has_rivals_; }

  const std::filesystem::path& root() const { return root_; }
  const std::filesystem::path& own() const { return own_; }
  std::filesystem::path model() const { return root_ / "model.safetensors"; }
  std::filesystem::path summary() const { return root_ / "summary.json"; }
  std::filesystem::path metrics() const { return root_ / "metrics.jsonl"; }
  std::filesystem::path pushes() const { return root_ / "pushes.jsonl"; }
  std::filesystem::path settings() const { return root_ / "cluster.toml"; }
  std::filesystem::path log() const { return own_ / "node.log"; }

private:
  bool can_resume(earlier_results policy) const;
  std::vector<std::filesystem::path> checkpoints_of_all_nodes() const;

  std::filesystem::path root_;
  std::filesystem::path own_;
  std::vector<std::filesystem::path> checkpoints_; ///< Of each server of the cluster.
  bool has_rivals_ = false;
  std::vector<file_lock> locks_;
};

} // namespace starling
