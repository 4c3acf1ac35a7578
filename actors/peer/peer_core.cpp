#include <utility>

#include <starling/actors/peer/peer_core.hpp>

namespace starling::gossip {

peer_core::peer_core(peer_setup given)
    : setup(std::move(given)),
      own(setup.training.optimizer, setup.filter, setup.training.steps, std::move(setup.start),
          setup.training.parts) {
  if (const auto saved = std::exchange(setup.resume_from, std::nullopt))
    own.restore(*saved);
}

void peer_core::assign(int64_t batch) {
  setup.computer->assign({.batch = batch * setup.filter.local_steps,
                          .values = own.values,
                          .id = ++assignment_id,
                          .step = own.step,
                          .checkpoints = checkpoints,
                          .bytes_sent = setup.out.bytes_sent()});
}

bool peer_core::have_scored(const merged_model& shared) const {
  if (!setup.loop || !setup.loop->can_score)
    return false;
  setup.computer->assign(
      {.values = shared.model, .step = shared.step, .what = assignment::purpose::score});
  return true;
}

void peer_core::announce(member subject, event_kind kind, std::string text, bool is_trouble) const {
  setup.host->happened(
      {.kind = kind, .subject = subject, .text = std::move(text), .is_trouble = is_trouble});
}

status_report peer_core::status(std::string_view own_state) const {
  const auto& counters = own.counters;
  status_report report{.own = {.who = setup.out.self(),
                               .state = own_state,
                               .steps = counters.steps,
                               .bytes = counters.bytes,
                               .rejected = counters.non_finite + counters.malformed},
                       .step = own.step,
                       .is_mixing = is_mixing};
  for (const auto& [other, known] : others.all())
    report.others.push_back(
        {.who = member::peer(other),
         .state = name_of(known.state),
         .silence = setup.timing.tick * std::max<int64_t>(0, known.silent_ticks - 1)});
  return report;
}

} // namespace starling::gossip
