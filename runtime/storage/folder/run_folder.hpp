#pragma once

#include <filesystem>
#include <functional>

#include <starling/config/cluster.hpp>
#include <starling/runtime/storage/folder/node_store.hpp>

namespace starling {

/// Another process is running as this node.
class name_taken : public config::error {
public:
  using config::error::error;
};

/// What to do about results that are in the folder already.
enum class earlier_results : uint8_t { keep, overwrite, resume };

/// How the processes that share a folder know that they are of one run. One of the digests must
/// agree: nodes may reach a hub by different addresses, and a node with the wrong settings is for
/// the hub to refuse, which can name the difference. A whole cluster in one command has neither.
struct run_signature {
  std::string settings;
  std::string addresses; ///< A digest of the names and addresses of the nodes that listen.
  std::string file;      ///< For a message.
};

/// A process's hold on the folder that a run writes to. It lasts until this object or its process
/// ends.
class run_folder {
public:
  /// Locks nodes/NAME for each of `nodes`, of which the first is its own. With a `signature`, it
  /// refuses a folder that another run is using. Throws `config::error`.
  run_folder(const config::cluster& cluster, const std::vector<config::node>& nodes,
             const std::optional<run_signature>& signature = std::nullopt,
             std::shared_ptr<node_store> store = nullptr);

  /// Lets child processes lock the nodes. The folder stays this run's.
  void release_nodes() { locks_.clear(); }

  /// Throws `config::error` unless those nodes can write all their files, and none of the user's
  /// is in the way. A cluster.toml of the user's may be `cluster_file` itself.
  void check_writable(const config::cluster& cluster, const std::vector<config::node>& nodes,
                      const std::filesystem::path& cluster_file) const;

  /// The processes of several servers may share the folder. The first calls `prepare`. For a later
  /// one this returns true, or throws `config::error` if the run that it would join is over.
  bool enter(const std::function<void()>& prepare);

  /// Calls `farewell`, while nobody else enters or leaves, with whether this process is the last.
  void leave(const std::function<void(bool is_last)>& farewell);

  /// Each nodes/*/`name` that Starling has written.
  std::vector<std::filesystem::path> in_all_nodes(const std::filesystem::path& name) const;

  /// Throws `config::error` if a new run would destroy a finished one unasked.
  void check_free(earlier_results policy) const;

  /// Clears the way for new results. Those that are to be kept move to previous/N. Any that are
  /// among the run's `inputs` are copied there, and stay until the run replaces them.
  void make_way(earlier_results policy, const std::vector<std::filesystem::path>& inputs) const;

  /// Whether a server that this process does not host may write here too.
  bool is_shared() const { return is_shared_; }
  /// Null if none was given.
  const std::shared_ptr<node_store>& store() const { return store_; }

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
    return is_shared_ ? own_ / file.filename() : file;
  }
  std::filesystem::path log() const { return own_ / "node.log"; }

private:
  void claim(const std::optional<run_signature>& signature);
  bool can_resume(earlier_results policy) const;
  std::vector<std::filesystem::path> node_folders() const;
  void clear(bool keeps, const std::vector<std::filesystem::path>& inputs) const;

  std::filesystem::path root_;
  std::filesystem::path own_;
  std::vector<std::string> names_;                 ///< Of all nodes of the cluster.
  std::vector<std::filesystem::path> checkpoints_; ///< Of each server of the cluster.
  bool is_shared_ = false;
  std::shared_ptr<node_store> store_;
  std::optional<file_lock> live_; ///< Shared by all processes of the run.
  std::vector<file_lock> locks_;
  std::optional<file_lock> in_use_; ///< Shared by the servers that have entered.
};

} // namespace starling
