#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/peer/state_exchange.hpp>

namespace starling::gossip {
namespace {

constexpr member first_peer = member::peer(0);

} // namespace

peer_state_exchange::peer_state_exchange(const peer_setup& setup, peer_model& own,
                                         peer_trainer& trainer, communicator& comm)
    : setup_(setup),
      own_(own),
      trainer_(trainer),
      comm_(comm),
      needs_first_weights_(setup.copies_first_values && comm.self() != first_peer) {
  note_restart(first_peer);
}

void peer_state_exchange::note_restart(member other) {
  if (other == asked_)
    asked_.reset();
  if (other != first_peer || !lacks_first_weights())
    return;
  comm_.send(first_peer, state_request{});
}

void peer_state_exchange::hear(const state_request& request) {
  if (request.is_final && result_)
    comm_.send(request.head.from, *result_);
  else if (!request.is_final && setup_.loop && setup_.copies_first_values)
    comm_.send(request.head.from, state_reply{.values = setup_.loop->first()});
}

void peer_state_exchange::hear(const state_reply& reply) {
  const bool is_wanted = reply.is_final ? reply.head.from == asked_ && !has_result_
                                        : reply.head.from == first_peer && lacks_first_weights();
  auto values = is_wanted ? sound_copy_of(reply.values, flat_sizes::of(own_.values)) : std::nullopt;
  if (values && reply.is_final) {
    finish(std::move(*values), reply.step);
  } else if (values) {
    own_.values = {values->parameters.to(own_.where()), values->buffers};
    needs_first_weights_ = false;
  }
}

bool peer_state_exchange::expects_first_weights() const {
  const bool was_heard = comm_.detector().incarnation_of(first_peer) != 0;
  return lacks_first_weights() &&
         (was_heard ? !comm_.has_timed_out(first_peer) : !comm_.has_listened());
}

void peer_state_exchange::do_without_first_weights() {
  if (lacks_first_weights())
    setup_.host->happened({event_kind::own_start, comm_.self(),
                           "starts from its own values, since peer-0's have not come; unless all "
                           "models are built from one seed, training will be slow at first",
                           true});
  needs_first_weights_ = false;
  comm_.abandon<state_request>(first_peer);
}

void peer_state_exchange::pass_on(metrics_record content) {
  if (content.is_score && content.step == awaited_score_)
    awaited_score_.reset();
  setup_.host->metrics_logged(comm_.self(), std::move(content));
}

bool peer_state_exchange::fetch_result(int collector) {
  if (!setup_.loop)
    return true;
  if (setup_.gossip->distrusts())
    finish(own_.values, own_.step);
  else if (std::exchange(asked_, member::peer(collector)) != member::peer(collector))
    comm_.send(member::peer(collector), state_request{.is_final = true});
  return has_result_;
}

void peer_state_exchange::offer_result(const std::map<int, peer_report>& reports) {
  auto merged = setup_.loop
                    ? merge_reports(reports, setup_.gossip->liars_feared(), comm_.self().rank)
                    : std::nullopt;
  if (!merged)
    return;
  result_ = {.is_final = true, .step = merged->step, .values = merged->model};
  if (trainer_.score(*merged))
    awaited_score_ = merged->step;
  finish(std::move(merged->model), merged->step);
}

void peer_state_exchange::finish(weights values, int64_t step) {
  has_result_ = true;
  trainer_.finish(std::move(values), step);
}

} // namespace starling::gossip
