#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <vector>

namespace starling {

/// Collects replies until there are q for a round: gradients, models or aggregates.
///
/// It keeps one reply for each sender, that of its newest round, and counts it for earlier rounds
/// too. So its memory is bounded, nobody has two votes, and whoever lags is never left waiting for
/// a reply that the others have moved on from.
template <class Reply>
class quorum_collector {
public:
  /// Returns false, and changes nothing, for a round that is closed or that the sender has
  /// answered.
  bool add(int sender, int64_t round, Reply reply) {
    if (round <= closed_ || round_of(sender) >= round)
      return false;
    seats_.insert_or_assign(sender, seat{round, ++arrivals_, std::move(reply)});
    return true;
  }

  std::optional<int64_t> round_of(int sender) const {
    const auto found = seats_.find(sender);
    return found == seats_.end() ? std::nullopt : std::optional(found->second.round);
  }

  int size() const { return static_cast<int>(seats_.size()); }

  /// The newest round that q senders have reached. Fewer than q cannot raise it, whatever they
  /// claim.
  std::optional<int64_t> round_reached_by(int q) const {
    if (size() < q)
      return std::nullopt;
    std::vector<int64_t> rounds;
    rounds.reserve(seats_.size());
    for (const auto& [sender, place] : seats_)
      rounds.push_back(place.round);
    std::ranges::nth_element(rounds, rounds.begin() + q - 1, std::greater{});
    return rounds[q - 1];
  }

  /// The first q replies for `round`, or as many as there are, in the order of their arrival.
  std::vector<Reply> first(int q, int64_t round) const {
    std::map<uint64_t, const Reply*> by_arrival;
    for (const auto& [sender, place] : seats_)
      if (place.round >= round)
        by_arrival.emplace(place.arrival, &place.reply);
    std::vector<Reply> replies;
    for (auto next = by_arrival.begin(); next != by_arrival.end() && q-- > 0; ++next)
      replies.push_back(*next->second);
    return replies;
  }

  std::vector<Reply> all() const { return first(size(), closed_); }

  /// Drops the replies up to this round, and ignores any more for it.
  void close(int64_t round) {
    closed_ = round;
    std::erase_if(seats_, [&](const auto& item) { return item.second.round <= round; });
  }

  void forget(int sender) { seats_.erase(sender); }

private:
  struct seat {
    int64_t round;
    uint64_t arrival;
    Reply reply;
  };

  std::map<int, seat> seats_;
  int64_t closed_ = std::numeric_limits<int64_t>::min();
  uint64_t arrivals_ = 0;
};

} // namespace starling
