#pragma once

#include <starling/actors/algorithms/aggregation/fragment_layout.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

struct training_settings;

/// How the gradients of a round come together.
struct exchange_settings {
  /// The workers that can be reached and trusted sum the fragments or else, if that `is_demanded`,
  /// all servers. If not, only the primary does.
  bool is_partitioned = false;
  bool is_demanded = false; ///< The file says which, and has not left it to `auto`.
  /// If not, each gradient travels whole in its push. The model must be known to settle this.
  bool has_fragments = false;
  size_t bucket_values_min = fragment_layout::bucket_values_min;
  std::string why_star; ///< If the workers' addresses would have given `auto` a partitioned one.

  /// Reads [exchange]. `others` has all else that the file says.
  static exchange_settings read(config::document& file, const config::cluster& cluster,
                                const training_settings& others);

  /// For a model of so many values, whose update site is known. Throws `config::error`.
  void settle(const config::document& file, const config::cluster& cluster,
              const training_settings& others, size_t parameters);
};

} // namespace starling
