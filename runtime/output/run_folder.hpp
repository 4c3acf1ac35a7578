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

  /// The processes of several servers may share the folder. The first calls `prepare`. For a later
  /// one this returns true, or throws `config::error` if the run that it would join is over.
  bool enter(const std::function<void()>& prepare);

  /// Calls `farewell`, while nobody else enters or leaves, with whether this process is the last.
  void leave(const std::function<void(bool is_last)>& farewell);

  /// Each nodes/*/`name` that exists.
  std::vector<std::filesystem::path> in_all_nodes(const std::filesystem::path& name) const;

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
  std::filesystem::path report() const { return root_ / "report.html"; }
  std::filesystem::path settings() const { return root_ / "cluster.toml"; }
  /// Where this process writes one of the above that only one server can have the last word on.
  std::filesystem::path own_draft_of(const std::filesystem::path& file) const {
    return has_rivals_ ? own_ / file.filename() : file;
  }
  std::filesystem::path log() const { return own_ / "node.log"; }

private:
  bool can_resume(earlier_results policy) const;
  file_lock take_turn() const;

  std::filesystem::path root_;
  std::filesystem::path own_;
  std::vector<std::filesystem::path> checkpoints_; ///< Of each server of the cluster.
  bool has_rivals_ = false;
  std::vector<file_lock> locks_;
  std::optional<file_lock> in_use_; ///< Shared by the servers that have entered.
};

} // namespace starling
