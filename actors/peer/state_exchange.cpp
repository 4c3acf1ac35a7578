#include <utility>

#include <starling/actors/peer/state_exchange.hpp>

namespace starling::gossip {

peer_handover::peer_handover(peer_core& core)
    : core_(core),
      lacks_first_values_(core.setup.copies_first_values && core.rank() > 0),
      first_borrower_(false, flat_sizes::of(core.own.values)),
      final_borrower_(true, flat_sizes::of(core.own.values)) {}

void peer_handover::overhear(int rank) {
  if (rank == 0)
    ticks_without_peer_0_ = 0;
}

void peer_handover::hear(const state_request& question) {
  auto& setup = core_.setup;
  if (question.is_final && result_) {
    ticks_since_asked_ = 0;
    final_lender_.answer(setup.out, question, *result_);
  } else if (!question.is_final && setup.loop && setup.copies_first_values) {
    first_lender_.answer(setup.out, question, {.values = setup.loop->first});
  }
}

void peer_handover::hear(const state_reply& answer) {
  auto values = (answer.is_final ? final_borrower_ : first_borrower_).take(answer);
  if (!values || values->parameters.empty())
    return;
  if (answer.is_final) {
    finish(std::move(*values), answer.step);
  } else if (lacks_first_values()) {
    core_.own.values = {values->parameters.to(core_.own.where()), values->buffers};
    lacks_first_values_ = false;
  }
}

void peer_handover::tick() {
  ++ticks_without_peer_0_;
  if (ticks_since_asked_)
    ++*ticks_since_asked_;
  if (lacks_first_values())
    first_borrower_.ask(core_.setup.out, member::peer(0));
}

bool peer_handover::expects_first_values() const {
  const auto& timing = core_.setup.timing;
  return lacks_first_values() && !timing.outlasts(ticks_without_peer_0_, timing.timeout);
}

void peer_handover::do_without_first_values() {
  if (lacks_first_values())
    core_.announce(core_.setup.out.self(), event_kind::own_start,
                   "starts from its own values, since peer-0's have not come; unless all models "
                   "are built from one seed, training will be slow at first",
                   true);
  lacks_first_values_ = false;
}

void peer_handover::pass_on(metrics_record content) {
  if (content.is_score && content.step == awaited_score_)
    awaited_score_.reset();
  core_.setup.host->metrics_logged(core_.setup.out.self(), std::move(content));
}

bool peer_handover::fetch_result(int collector) {
  if (!core_.setup.loop)
    return true;
  if (core_.keys.distrusts())
    finish(core_.own.values, core_.own.step);
  else
    final_borrower_.ask(core_.setup.out, member::peer(collector));
  return has_result_;
}

void peer_handover::offer_result(const std::map<int, peer_report>& reports) {
  auto merged = core_.setup.loop ? merge_reports(reports, core_.keys.liars_feared(), core_.rank())
                                 : std::nullopt;
  if (!merged)
    return;
  result_ = {.step = merged->step, .values = merged->model};
  if (core_.have_scored(*merged))
    awaited_score_ = merged->step;
  finish(std::move(merged->model), merged->step);
}

bool peer_handover::is_asked() const {
  const auto& timing = core_.setup.timing;
  return ticks_since_asked_ && !timing.outlasts(*ticks_since_asked_, timing.timeout);
}

void peer_handover::finish(weights values, int64_t step) {
  has_result_ = true;
  core_.setup.computer->assign({.values = std::move(values),
                                .step = step,
                                .what = assignment::purpose::finish,
                                .bytes_sent = core_.setup.out.bytes_sent()});
}

} // namespace starling::gossip
