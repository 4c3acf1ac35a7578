#include <array>
#include <utility>

#include <starling/actors/protocol/view.hpp>
#include <starling/config/text.hpp>

namespace starling {

std::string_view name_of(presence state) {
  constexpr std::array names{"absent", "live", "lost", "left", "finished"};
  return names.at(static_cast<size_t>(state));
}

roster::roster(int workers, std::optional<int64_t> min_workers, liveness_timing timing, int floor)
    : seats_(static_cast<size_t>(workers)),
      min_workers_(min_workers),
      floor_(floor),
      timing_(timing) {}

roster roster::of_servers(int servers, member self, liveness_timing timing) {
  roster result(servers, std::nullopt, timing);
  result.kind_ = role::server;
  if (self.kind == role::server) {
    result.own_rank_ = self.rank;
    result.set(self.rank, presence::live);
  }
  return result;
}

roster::news roster::hear(const envelope& head, std::optional<uint64_t> size) {
  auto& place = seats_.at(head.from.rank);
  // Incarnations have no order. If we took the wrong one for the newer, it will fall silent.
  if (head.incarnation == place.replaced_incarnation && place.state == presence::live)
    return news::ignored;
  const bool restarted = head.incarnation != place.incarnation;
  if (restarted) {
    place.bytes_sent = 0;
    place.replaced_incarnation = std::exchange(place.incarnation, head.incarnation);
    place.is_dismissed = false;
    place.has_quit = false;
  }
  const auto fresh = size.value_or(head.bytes_sent - std::min(head.bytes_sent, place.bytes_sent));
  place.bytes_sent += fresh;
  bytes_sent_ += fresh;
  place.silent_ticks = 0;
  if (place.ruled_out || place.is_dismissed)
    return news::ignored;
  if (place.state == presence::live && !restarted)
    return news::none;
  set(head.from.rank, presence::live);
  return news::joined;
}

std::vector<int> roster::tick() {
  std::vector<int> lost;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != own_rank_ && timing_.outlasts(++seats_.at(rank).silent_ticks, timing_.timeout) &&
        is_live(rank)) {
      set(rank, presence::lost);
      lost.push_back(rank);
    }
  }
  return lost;
}

void roster::set(int rank, presence state) {
  const auto before = std::exchange(seats_.at(rank).state, state);
  const auto change_in = [&](presence counted) {
    return (state == counted ? 1 : 0) - (before == counted ? 1 : 0);
  };
  live_ += change_in(presence::live);
  left_ += change_in(presence::left);
}

void roster::dismiss(int rank, presence state) {
  set(rank, state);
  seats_.at(rank).is_dismissed = true;
}

std::vector<member> roster::live_others() const {
  std::vector<member> others;
  for (int rank = 0; rank < size(); ++rank)
    if (is_live(rank) && rank != own_rank_)
      others.push_back({.kind = kind_, .rank = rank});
  return others;
}

std::vector<presence> roster::final_states() const {
  std::vector<presence> states;
  states.reserve(seats_.size());
  for (const auto& place : seats_)
    states.push_back(place.state == presence::live ? presence::lost : place.state);
  if (own_rank_)
    states.at(*own_rank_) = presence::finished;
  return states;
}

int roster::possible() const {
  return static_cast<int>(std::ranges::count_if(
      seats_, [](const seat& place) { return !place.ruled_out && !place.has_quit; }));
}

bool roster::is_deserted() const {
  return live_ < floor_ && possible() < floor_ && std::ranges::any_of(seats_, &seat::has_quit);
}

std::string roster::missing() const {
  std::vector<std::string> names;
  for (int rank = 0; rank < size(); ++rank)
    if (!is_live(rank))
      names.push_back(to_string(member{.kind = kind_, .rank = rank}));
  return config::listed(names, "and");
}

int roster::needed(bool started) const {
  return std::max(floor_,
                  started ? min_workers_.value_or(1) - left_ : min_workers_.value_or(size()));
}

actor_status roster::status(int rank) const {
  const auto& place = seats_.at(rank);
  return {.who = {.kind = kind_, .rank = rank},
          .state = name_of(place.state),
          .silence = timing_.tick * std::max<int64_t>(0, place.silent_ticks - 1),
          .bytes = static_cast<int64_t>(place.bytes_sent)};
}

void roster::save(saved_state& out) const {
  std::vector<int64_t> pairs;
  for (const auto& place : seats_)
    pairs.insert(pairs.end(),
                 {static_cast<int64_t>(place.incarnation), static_cast<int64_t>(place.bytes_sent)});
  out.put("bytes_up", {static_cast<int64_t>(bytes_sent())});
  out.put("bytes_up.by_incarnation", pairs);
}

void roster::restore(const saved_state& in) {
  bytes_sent_ = static_cast<uint64_t>(in.number("bytes_up"));
  const auto pairs = in.numbers("bytes_up.by_incarnation", 2);
  for (size_t rank = 0; rank < seats_.size(); ++rank) {
    auto& place = seats_[rank];
    const bool is_saved = 2 * rank < pairs.size();
    const auto incarnation = static_cast<uint64_t>(is_saved ? pairs[2 * rank] : 0);
    // A backup hears the workers itself, and may know better.
    if (is_saved && (place.state == presence::absent || place.incarnation == incarnation)) {
      const auto bytes = static_cast<uint64_t>(pairs[2 * rank + 1]);
      place.incarnation = incarnation;
      place.bytes_sent = std::max(place.bytes_sent, bytes);
      bytes_sent_ -= bytes;
    }
    bytes_sent_ += place.bytes_sent;
  }
}

} // namespace starling
