#include <utility>

#include <starling/actors/gossip/peer_core.hpp>

namespace starling::gossip {

peer_core::peer_core(peer_setup given)
    : setup(std::move(given)),
      own(setup.training.optimizer, setup.filter, setup.training.steps, std::move(setup.start)) {
  if (const auto saved = std::exchange(setup.resume_from, std::nullopt))
    own.restore(*saved);
}

void peer_core::assign(int64_t batch) {
  setup.computer->assign(
      {.batch = batch, .values = own.values, .id = ++assignment_id, .step = own.step});
}

void peer_core::announce(member subject, std::string kind, std::string text,
                         bool is_trouble) const {
  setup.host->happened({.kind = std::move(kind),
                        .subject = subject,
                        .text = std::move(text),
                        .is_trouble = is_trouble});
}

} // namespace starling::gossip
