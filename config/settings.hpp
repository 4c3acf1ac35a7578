#pragma once

#include <span>
#include <string>

namespace starling::config {

/// A key in force, whether it was given or took its default.
struct setting {
  std::string path; ///< Such as "optimizer.lr" or "node.0.name".
  std::string text; ///< The value, in TOML.
  bool shared; ///< Whether all nodes must agree on it. Addresses, paths and devices may differ.
};

/// A cluster file that gives exactly these settings.
std::string to_cluster_file(std::span<const setting> settings);

} // namespace starling::config
