#pragma once

#include <starling/actors/algorithms/aggregation/robust_aggregation.hpp>

// What compression, local steps and sampling combine with.

namespace starling {

/// Refuses the combinations that cannot train as their user expects.
void refuse_unsound(config::document& file, const config::cluster& cluster,
                    const robust_aggregation& aggregation);

/// Throws `config::error` if [compression] does not suit a model with that many parameters.
void check_compression_fits(const config::document& file, const config::cluster& cluster,
                            size_t parameters);

struct caution {
  std::string key;
  std::string text;
};

/// The combinations that train, but with a catch.
std::vector<caution> cautions_about(const config::cluster& cluster,
                                    const robust_aggregation& aggregation, size_t parameters);

} // namespace starling
