#pragma once

#include <map>
#include <optional>
#include <span>

#include <starling/actors/gossip/messages.hpp>

namespace starling {

/// The peers' models at one time, as one.
struct survey {
  int64_t step = 0;
  int64_t examples = 0;
  double loss = 0;
  weights model;
  double consensus_distance = 0; ///< The mean squared distance of the models from their mean.
  int peers = 0;
  uint64_t bytes = 0; ///< That they have sent.
};

/// The mean by push-sum's weights or, where peers may lie, the median of each value. Real buffers
/// are averaged, and integer ones are those of the first. The reports are finite, on one device,
/// and in the order of their ranks.
survey survey_of(std::span<const peer_report> reports, bool distrusts);

/// The result of a run, from reports that have been screened; nothing if none has passed. A peer
/// that retired before the last tenth of the run is left out of the model.
std::optional<survey> final_survey(const std::map<int, peer_report>& reports, bool distrusts);

} // namespace starling
