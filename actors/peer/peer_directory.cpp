#include <algorithm>
#include <numeric>

#include <starling/actors/peer/peer_directory.hpp>

namespace starling::gossip {

peer_directory::peer_directory(const settings& given, communicator& comm)
    : keys_(given),
      comm_(comm),
      ranks_(static_cast<size_t>(given.open ? given.open->listed : given.graph.size())) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
  if (!is_listed(comm.self().rank))
    ranks_.push_back(comm.self().rank);
}

std::set<int> peer_directory::neighbours() const {
  const int self = comm_.self().rank;
  if (!keys_.open) {
    const auto fixed = keys_.graph.neighbours(self);
    return {fixed.begin(), fixed.end()};
  }
  std::set<int> found;
  const size_t size = ranks_.size();
  const auto place = static_cast<size_t>(std::ranges::lower_bound(ranks_, self) - ranks_.begin());
  for (size_t hop = 1; hop < size; hop *= 2)
    found.insert({ranks_[(place + hop) % size], ranks_[(place + size - hop) % size]});
  return found;
}

void peer_directory::hear(const peer_list& list) {
  const auto is_rank = [](int rank) { return rank >= 0 && rank <= config::ranks_max; };
  if (keys_.open && is_listed(list.head.from.rank) && list.ranks.size() <= config::peers_max &&
      std::ranges::all_of(list.ranks, is_rank))
    lists_[list.head.from.rank] = list.ranks;
}

void peer_directory::meet(member other) {
  if (!told_.empty())
    comm_.send(other, peer_list{.ranks = told_});
}

bool peer_directory::review() {
  if (!keys_.open)
    return false;
  const auto& members = comm_.members();
  std::vector<int> heard{comm_.self().rank};
  // A listed peer that has restarted would otherwise tell the others that they are gone.
  if (is_listed(comm_.self().rank) && comm_.age() > 2) {
    for (const auto other : members.live_others(role::peer))
      heard.push_back(other.rank);
    if (std::exchange(told_, heard) != heard)
      comm_.send_to_live(role::peer, peer_list{.ranks = told_});
  }
  // Without any listed peer, the last lists are all that there is to go by.
  const auto is_live = [&](const auto& item) { return members.is_live(member::peer(item.first)); };
  if (is_listed(comm_.self().rank) || std::ranges::any_of(lists_, is_live))
    std::erase_if(lists_, std::not_fn(is_live));
  std::set<int> all(heard.begin(), heard.end());
  for (int rank = 0; rank < keys_.open->listed; ++rank)
    all.insert(rank);
  for (const auto& [sender, list] : lists_)
    all.insert(list.begin(), list.end());
  if (std::ranges::equal(all, ranks_))
    return false;
  ranks_.assign(all.begin(), all.end());
  return true;
}

} // namespace starling::gossip
