#include <fmt/format.h>

#include <starling/actors/protocol/momentum_masks.hpp>
#include <starling/actors/worker/median_session.hpp>

namespace starling {
namespace {

int64_t median_of(const std::vector<model>& offers, int64_t model::* number) {
  std::vector<int64_t> numbers(offers.size());
  std::ranges::transform(offers, numbers.begin(), number);
  return lower_median(numbers);
}

} // namespace

median_session::median_session(worker_setup& setup)
    : server_session(setup),
      quorum_(setup.servers - setup.lying_servers),
      servers_(roster::of_servers(setup.servers, setup.out.self(), setup.timing)),
      votes_(setup.lying_servers) {}

void median_session::hear(packet message) {
  const int server = head_of(message).from.rank;
  const auto news = servers_.hear(head_of(message));
  if (news == roster::news::ignored)
    return;
  if (news == roster::news::joined) {
    models_.forget(server);
    votes_.forget(server);
    held_.erase(server);
  }
  if (const auto* offer = std::get_if<model>(&message)) {
    take(*offer);
  } else if (const auto* answer = std::get_if<verdict>(&message)) {
    take(*answer);
  } else if (const auto* vote = std::get_if<stop>(&message)) {
    votes_.add(*vote);
    outcome_ = votes_.decision();
  }
}

void median_session::take(model message) {
  const auto server = message.head.from;
  // One that does not fit is left for the next verdict to show as missing.
  if (message.seq <= models_.round_of(server.rank).value_or(0) ||
      !setup_.sizes.fit(message.values.buffers) ||
      !held_[server.rank].follow(message, codecs_, setup_.sizes.parameters))
    return;
  if (message.serial != 0)
    ask(server, false);
  message.values = screened(message.values, setup_.where);
  models_.add(server.rank, message.seq, message);
}

void median_session::take(const verdict& message) {
  const auto server = message.head.from;
  if (may_resend_.erase(server.rank) == 0)
    return;
  if (message.model_seq > models_.round_of(server.rank).value_or(0))
    ask(server, true);
  if (message.result == outcome::missing && last_push_ && message.seq == last_push_->seq)
    setup_.out.send(server, *last_push_);
}

std::optional<server_session::job> median_session::next_job() {
  const auto round = models_.round_reached_by(quorum_);
  // The round goes back only if servers have resumed from checkpoints, and then all stands still.
  if (is_computing_ || !round || round == seq_ || (round < seq_ && idle_ticks_ < 2))
    return std::nullopt;
  const auto offers = models_.first(quorum_, *round);
  std::vector<weights> candidates(offers.size());
  std::ranges::transform(offers, candidates.begin(), &model::values);
  auto agreed = median_of(candidates, setup_.lying_servers);
  if (!agreed) {
    std::vector<std::string> senders;
    for (const auto& offer : offers)
      if (offer.values.parameters.empty())
        senders.push_back(to_string(offer.head.from));
    fail(config::listed(senders, "and") +
         " sent models that are not finite; replace those servers, or raise replication.byzantine");
    return std::nullopt;
  }
  const int64_t last_version = std::min(std::exchange(seq_, *round), *round - 1) - 1;
  is_computing_ = true;
  checkpoint_step_ = std::min(checkpoint_step_, seq_ - 1);
  note_checkpoint(median_of(offers, &model::checkpoint));
  // A push counts as kept if most servers say so.
  return job{
      .known = {.next_seq = seq_, .kept_seq = median_of(offers, &model::kept_seq)},
      .version = seq_ - 1,
      .turn = median_of(offers, &model::turn),
      .values = std::move(*agreed),
      .mask = agreed_mask(offers, last_version, setup_.sizes.parameters, setup_.lying_servers),
      .wants_score = std::ranges::count(offers, true, &model::wants_score) > setup_.lying_servers};
}

void median_session::submit(push result) {
  result.seq = seq_;
  result.version = seq_ - 1;
  is_computing_ = false;
  idle_ticks_ = 0;
  last_push_ = std::move(result);
  for (const auto server : servers_.live_others())
    setup_.out.send(server, *last_push_);
}

void median_session::tick() {
  const auto& timing = setup_.timing;
  tell_all(heartbeat{.can_score = can_score()});
  for (const int server : servers_.tick())
    setup_.host->happened({.kind = event_kind::lost,
                           .subject = member::server(server),
                           .text = "is lost: silent for " + config::to_string(timing.timeout),
                           .is_trouble = true});
  // A wait counts as long once it spans a whole tick.
  if (!is_computing_ && ++idle_ticks_ > 1) {
    for (const auto server : servers_.live_others()) {
      may_resend_.insert(server.rank);
      ask(server, false);
    }
  }
  ticks_without_quorum_ = servers_.live() < quorum_ ? ticks_without_quorum_ + 1 : 0;
  if (timing.outlasts(ticks_without_quorum_, timing.join_timeout))
    fail(fmt::format(
        "waited {} for {}; start their nodes, check their addresses, or raise network.join_timeout",
        config::to_string(timing.join_timeout), servers_.missing()));
}

void median_session::ask(member server, bool lacks_model) {
  setup_.out.send(server, pull{.seq = last_push_ ? last_push_->seq : 0,
                               .lacks_model = lacks_model,
                               .held = held_[server.rank].serial});
}

} // namespace starling
