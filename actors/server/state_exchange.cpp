#include <fmt/format.h>

#include <starling/actors/server/state_exchange.hpp>

namespace starling {

void server_state_exchange::request_first_weights() {
  if (!lacks_first_weights())
    return;
  auto holders = comm_.members().live_others(role::worker);
  if (!training_.aggregation().is_on())
    holders.resize(std::ssize(holders) >= workers_.needed(false) ? 1 : 0);
  for (const auto holder : holders)
    if (!answered_.contains(holder) && asked_.insert(holder).second)
      comm_.send(holder, state_request{});
}

std::optional<std::string> server_state_exchange::take(const state_reply& reply) {
  const auto holder = reply.head.from;
  if (!lacks_first_weights() || reply.is_final || !asked_.contains(holder) ||
      !answered_.insert(holder).second)
    return std::nullopt;
  const int needed = training_.aggregation().votes_needed(workers_.needed(false));
  if (auto values = sound_copy_of(reply.values, flat_sizes::of(training_.model()))) {
    const auto same = std::ranges::find_if(
        candidates_, [&](const candidate& other) { return have_same_bits(other.values, *values); });
    if (++(same != candidates_.end() ? *same : candidates_.emplace_back(*values)).votes >= needed) {
      values->parameters = values->parameters.to(training_.model().parameters.where());
      training_.adopt(std::move(*values), 0, 0);
      needs_first_weights_ = false;
      candidates_.clear();
      return std::nullopt;
    }
  }
  int most = 0;
  for (const auto& next : candidates_)
    most = std::max(most, next.votes);
  if (most + workers_.capacity() - std::ssize(answered_) >= needed)
    return std::nullopt;
  return fmt::format(
      "workers may lie, so {} must agree on the model's first values, and they do not; call "
      "torch.manual_seed with one seed before each builds its model, or give model.init",
      needed);
}

void server_state_exchange::send_final_weights(member worker, loop_brief brief) {
  // Servers that may lie must choose the same scorer, so it is not simply the first to ask.
  if (!final_scorer_ || comm_.members().state(*final_scorer_) == presence::lost)
    final_scorer_ = workers_.first_scorer();
  comm_.send(worker, state_reply{.is_final = true,
                                 .step = training_.version(),
                                 .wants_score = final_scorer_ == worker,
                                 .values = training_.model(),
                                 .loop = std::move(brief)});
}

} // namespace starling
