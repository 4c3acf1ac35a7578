#pragma once

#include <filesystem>

#include <starling/config/nodes.hpp>
#include <starling/runtime/file_descriptor.hpp>

namespace starling {

/// A node's hold on the folder that a run writes to. It lasts until this object or its process
/// ends.
class run_folder {
public:
  /// Locks `root`/nodes/NAME. The node with the server also makes way for new results: it refuses
  /// those of a finished run unless it may `overwrite` them, and moves any others to previous/.
  /// Throws `config::error`.
  run_folder(std::filesystem::path root, const config::node& owner, bool overwrite);

  const std::filesystem::path& root() const { return root_; }
  std::filesystem::path model() const { return root_ / "model.safetensors"; }
  std::filesystem::path summary() const { return root_ / "summary.json"; }
  std::filesystem::path metrics() const { return root_ / "metrics.jsonl"; }
  std::filesystem::path settings() const { return root_ / "cluster.toml"; }
  std::filesystem::path log() const { return own_ / "node.log"; }

private:
  void lock(const std::string& name);
  void make_way(bool overwrite) const;

  std::filesystem::path root_;
  std::filesystem::path own_;
  file_descriptor lock_;
};

} // namespace starling
