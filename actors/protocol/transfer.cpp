#include <algorithm>
#include <utility>

#include <starling/actors/protocol/transfer.hpp>

namespace starling::gossip {

transfer channel::post(transfer next) {
  next.seq = ++last_sent_;
  next.oldest = open_.empty() ? next.seq : open_.front().message.seq;
  open_.push_back({.message = next, .questions_before = questions_});
  return next;
}

std::vector<transfer> channel::hear(const transfer_ack& news) {
  has_news_ |= news.asks > questions_heard_;
  questions_heard_ = std::max(questions_heard_, news.asks);
  arrived_ = std::max(arrived_, news.received);
  for (; !open_.empty() && open_.front().message.seq <= news.consumed; nudges_ = 0)
    open_.pop_front();
  std::vector<transfer> lost;
  for (auto& [message, questions_before] : open_) {
    // The receiver takes none out of order, so those behind a lost one go again too.
    if (message.seq <= arrived_ ||
        (lost.empty() && questions_before >= std::min(news.answers, questions_)))
      continue;
    questions_before = questions_;
    lost.push_back(message);
    nudges_ = 0;
  }
  return lost;
}

void channel::nudge() {
  nudges_ = open_.empty() ? 0 : nudges_ + 1;
  if (is_reminder_due(nudges_)) {
    ++questions_;
    has_news_ = true;
  }
}

bool channel::receive(transfer arrival) {
  if (arrival.seq <= received_)
    return false;
  const bool is_next = arrival.seq - 1 == received_ || arrival.seq == arrival.oldest;
  if (is_next && std::ssize(inbox_) < 2 * transfers_open_max) {
    received_ = arrival.seq;
    inbox_.push_back(std::move(arrival));
  }
  return true;
}

transfer channel::take(const std::deque<transfer>::const_iterator& which) {
  auto taken = *which;
  inbox_.erase(which);
  has_news_ = true;
  return taken;
}

std::optional<transfer_ack> channel::take_ack() {
  if (!std::exchange(has_news_, false))
    return std::nullopt;
  return transfer_ack{.received = received_,
                      .consumed = received_ - std::ssize(inbox_),
                      .answers = questions_heard_,
                      .asks = questions_};
}

} // namespace starling::gossip
