#pragma once

#include <map>
#include <optional>

#include <starling/actors/protocol/gossip_messages.hpp>

namespace starling {

/// The peers' models at one time, as one.
struct merged_model {
  int64_t step = 0;
  int64_t examples = 0;
  double loss = 0;
  weights model;
  double consensus_distance = 0; ///< The mean squared distance of the models from their mean.
  int peers = 0;                 ///< How many models were merged.
  uint64_t bytes = 0;            ///< That the peers have sent.
};

/// Merges reports that have been screened, and gives nothing if none has passed. Stale models are
/// left out. The result is the mean by push-sum's weights or, if there may be `liars`, the median
/// of each value. Liars could decide a median of fewer than 2 · `liars` + 1 models, so the result
/// is then the model of rank `own` alone.
std::optional<merged_model> merge_reports(const std::map<int, peer_report>& reports,
                                          std::optional<int> liars = {}, int own = 0);

} // namespace starling
