#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/worker/state_exchange.hpp>

namespace starling {

void worker_state_exchange::hear(const packet& message) {
  if (!setup_.loop)
    return;
  const auto from = head_of(message).from;
  if (const auto* request = std::get_if<state_request>(&message);
      request != nullptr && !request->is_final) {
    comm_.send(from, state_reply{.values = setup_.loop->first()});
  } else if (const auto* order = std::get_if<stop>(&message)) {
    if (order->status == run_status::finished && asked_.insert(from).second && !has_handed_over_)
      comm_.send(from, state_request{.is_final = true});
  } else if (const auto* reply = std::get_if<state_reply>(&message);
             reply != nullptr && reply->is_final && asked_.contains(from) && !has_handed_over_) {
    if (const auto values = sound_copy_of(reply->values, setup_.sizes))
      replies_.insert_or_assign(from, *reply).first->second.values = *values;
  } else if (const auto* wanted = std::get_if<loop_state_request>(&message)) {
    requested_round_ = wanted->round;
    is_recovering_ = wanted->round == 0;
  } else if (const auto* answer = std::get_if<deal>(&message);
             answer != nullptr && wish_ && answer->content.serial == wish_->serial) {
    wish_.reset();
    loop_.assign({.what = assignment::purpose::deal, .examples = answer->content});
  }
}

void worker_state_exchange::answer_request(int64_t round) {
  if (!requested_round_ || round < *requested_round_)
    return;
  requested_round_.reset();
  loop_.assign({.what = assignment::purpose::save});
}

void worker_state_exchange::pass_on(loop_state state) {
  awaits_last_state_ = false;
  comm_.send(primary(), loop_state_reply{.state = std::move(state)});
}

bool worker_state_exchange::is_sending_state() const {
  return comm_.transfers(primary()).is_sending<loop_state_reply>() &&
         comm_.members().is_live(primary());
}

void worker_state_exchange::pass_on(deal_wish wish) {
  wish_ = wish;
  wish_ticks_ = 0;
  comm_.send(primary(), deal_request{.wish = wish});
}

// The primary may have changed, or may not have been training yet.
void worker_state_exchange::tick() {
  if (wish_ && ++wish_ticks_ > 1 && !comm_.transfers(primary()).is_sending<deal_request>())
    pass_on(*wish_);
}

void worker_state_exchange::hand_over() {
  using enum assignment::purpose;
  std::vector<weights> models;
  std::vector<int64_t> steps;
  int score_requests = 0;
  auto brief = setup_.lying_servers == 0 ? replies_.begin()->second.loop : std::nullopt;
  // No push carries what a loop has written to its frozen tensors.
  awaits_last_state_ = brief && brief->is_main && setup_.loop.value().has_frozen &&
                       setup_.site == update_site::server;
  if (awaits_last_state_)
    loop_.assign({.what = save});
  for (const auto& [server, reply] : std::exchange(replies_, {})) {
    models.push_back(reply.values);
    steps.push_back(reply.step);
    score_requests += reply.wants_score ? 1 : 0;
  }
  assignment last{.values = models.size() == 1 ? models.front() : median_of(models, 0).value(),
                  .step = lower_median(steps),
                  .what = score,
                  .brief = std::move(brief)};
  if (score_requests > setup_.lying_servers) {
    awaited_score_ = last.step;
    loop_.assign(last);
  }
  last.what = finish;
  last.bytes_sent = comm_.bytes_sent();
  loop_.assign(std::move(last));
  has_handed_over_ = true;
}

void worker_state_exchange::pass_on(metrics_record content) {
  if (content.is_score && content.step == awaited_score_)
    awaited_score_.reset();
  comm_.send_to_all(role::server,
                    user_metrics{.serial = ++records_sent_, .content = std::move(content)});
}

bool worker_state_exchange::conclude(bool is_overdue) {
  if (!setup_.loop)
    return true;
  if (std::ssize(replies_) > 2 * int64_t{setup_.lying_servers})
    hand_over();
  if (!is_overdue &&
      std::ranges::any_of(asked_, [&](member server) { return !comm_.has_timed_out(server); }))
    return has_handed_over_ && !awaited_score_ && !awaits_last_state_ && !is_sending_state();
  if (!has_handed_over_)
    setup_.host->happened({event_kind::incomplete, comm_.self(),
                           "has not received the final model, and keeps the last that it had; the "
                           "server's model.safetensors is the result",
                           true});
  return true;
}

} // namespace starling
