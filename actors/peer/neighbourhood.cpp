#include <utility>

#include <starling/actors/peer/neighbourhood.hpp>
#include <starling/config/text.hpp>

namespace starling::gossip {
namespace {

using enum beacon::stage;

/// All but what would make every transfer a piece of news.
auto gist_of(const beacon& news) {
  return std::tie(news.phase, news.ready, news.anchor, news.is_late, news.model_request,
                  news.is_mending, news.is_bridge);
}

} // namespace

neighbourhood::neighbourhood(const settings& given, communicator& comm)
    : settings_(given), comm_(comm) {
  draw_graph();
  comm.expect_liars(role::peer, given.liars);
}

void neighbourhood::draw_graph() {
  const auto graph = directory_.neighbours();
  for (const int rank : graph)
    watch(rank);
  for (int rank = 0; settings_.open && rank < settings_.open->listed; ++rank)
    if (rank != comm_.self().rank)
      watch(rank);
  std::vector<int> useless;
  for (auto& [rank, other] : watched_)
    if (other.is_in_graph = graph.contains(rank); !has_use_for(rank))
      useless.push_back(rank);
  for (const int rank : useless)
    unwatch(rank);
  degree_ = static_cast<int>(graph.size());
}

std::vector<int> neighbourhood::follow_directory() {
  const auto before = settings_.open ? ranks() : std::vector<int>();
  std::vector<int> gone;
  if (directory_.review()) {
    draw_graph();
    std::ranges::set_difference(before, ranks(), std::back_inserter(gone));
  }
  return gone;
}

bool neighbourhood::has_use_for(int rank) const {
  return directory_.is_listed(rank) || directory_.is_listed(comm_.self().rank) ||
         (watched_.contains(rank) && watched_.at(rank).is_in_graph);
}

void neighbourhood::unwatch(int rank) {
  watched_.erase(rank);
  comm_.members().remove(member::peer(rank));
}

void neighbourhood::watch(int rank) {
  if (watched_.try_emplace(rank).second)
    comm_.members().add(member::peer(rank));
}

// -- Hearing --------------------------------------------------------------------------------------

void neighbourhood::note(const view_change& change) {
  auto& other = watched_.at(change.who.rank);
  if (change.has_restarted || (change.now == presence::live && !other.was_live))
    other = {.is_in_graph = other.is_in_graph, .was_live = true, .is_late = own_.phase != waiting};
  if (change.now != presence::live) {
    is_mending_ |= change.now != presence::finished;
    return;
  }
  other.anchor = own_.step;
  other.is_owed_beacon = true;
}

bool neighbourhood::hear(const beacon& news) {
  const auto from = news.head.from;
  auto& other = watched_.at(from.rank);
  if (!comm_.members().is_live(from) || news.serial <= other.said.serial)
    return false;
  if (news.head.receiver != comm_.incarnation()) {
    other.is_owed_beacon = true;
    return false;
  }
  other.said = news;
  is_mending_ |= news.is_mending;
  other.has_retired = news.phase == retired;
  if (other.has_retired)
    comm_.members().depart(from, presence::left);
  return other.has_retired;
}

void neighbourhood::hear(peer_values arrival) {
  const auto from = arrival.head.from;
  if (watched_.contains(from.rank) && !comm_.members().entry_of(from).has_departed)
    watched_.at(from.rank).inbox.push_back(std::move(arrival));
}

bool neighbourhood::hear(const leave& farewell) {
  const auto from = farewell.head.from;
  if (!watched_.contains(from.rank))
    return false;
  watched_.at(from.rank).has_retired = false;
  if (comm_.members().entry_of(from).has_departed)
    return false;
  comm_.members().depart(
      from, farewell.status == run_status::finished ? presence::finished : presence::left);
  return true;
}

void neighbourhood::note_lag(int rank, bool lags) {
  auto& other = watched_.at(rank);
  other.lags = lags;
  other.has_lagged |= lags;
  is_mending_ |= lags;
}

void neighbourhood::tick() {
  for (auto& [rank, other] : watched_) {
    other.is_owed_beacon = true;
    if (own_.phase != waiting || is_mending_)
      comm_.expect(member::peer(rank));
  }
}

// -- Speaking -------------------------------------------------------------------------------------

void neighbourhood::mend() {
  const int size = settings_.graph.size();
  const int self = comm_.self().rank;
  int next = (self + 1) % size;
  while (next != self && (is_gone(next) || (watched_.contains(next) && watched_.at(next).lags)))
    next = (next + 1) % size;
  bridge_.reset();
  if (next == self || settings_.graph.ever_sends(self, next))
    return;
  bridge_ = next;
  watch(next);
}

void neighbourhood::speak(standing own) {
  own_ = own;
  if (is_mending_ && !settings_.open)
    mend();
  const int64_t ready = readiness();
  for (auto& [rank, other] : watched_) {
    if (own.phase == waiting) // Peers that resume agree on a step before they start.
      other.anchor = own.step;
    const beacon news{.serial = beacons_ + 1,
                      .phase = own.phase,
                      .ready = ready,
                      .anchor = other.anchor,
                      .sent = comm_.transfers(member::peer(rank)).last_sent_in_order(),
                      .is_late = other.is_late,
                      .model_request = own.model_request,
                      .is_mending = is_mending_,
                      .is_bridge = is_bridge_to(rank),
                      .step = own.step,
                      .age = own.age};
    if (std::exchange(other.is_owed_beacon, false) || gist_of(news) != gist_of(other.told)) {
      ++beacons_;
      comm_.send(member::peer(rank), other.told = news);
    }
    comm_.set_backlog(member::peer(rank), std::ssize(other.inbox));
  }
}

// -- How things stand -----------------------------------------------------------------------------

int64_t neighbourhood::unused_by(int rank) const {
  return comm_.transfers(member::peer(rank)).unused();
}

bool neighbourhood::is_met(int rank) const {
  return state(rank) == presence::live && watched_.at(rank).said.serial > 0;
}

bool neighbourhood::is_done(int rank) const {
  return is_met(rank) && watched_.at(rank).said.phase == done;
}

bool neighbourhood::is_bridged(int rank) const {
  if (is_bridge_to(rank) || settings_.open)
    return is_bridge_to(rank);
  // Only the nearest rank before this one can be right to ask, so a liar cannot push its way in.
  // One that has lagged does not count: the asker may find that it still does.
  const int size = settings_.graph.size();
  const auto gap = [&](int other) { return (comm_.self().rank - other + size) % size; };
  return watched_.at(rank).said.is_bridge && std::ranges::none_of(watched_, [&](const auto& item) {
           return is_met(item.first) && !item.second.has_lagged && gap(item.first) < gap(rank);
         });
}

bool neighbourhood::is_adjacent(int rank) const {
  return state(rank) == presence::live && (watched_.at(rank).is_in_graph || is_bridged(rank));
}

bool neighbourhood::is_partner(int rank) const {
  if (!is_adjacent(rank))
    return false;
  const auto& other = watched_.at(rank);
  return other.said.phase != waiting || (other.said.model_request == 0 && !other.is_late);
}

std::vector<int> neighbourhood::partners() const {
  std::vector<int> ranks;
  for (const auto& [rank, other] : watched_)
    if (is_partner(rank))
      ranks.push_back(rank);
  return ranks;
}

double neighbourhood::attendance() const {
  const auto there = std::ranges::count_if(watched_, [&](const auto& item) {
    return item.second.is_in_graph && is_partner(item.first);
  });
  return static_cast<double>(there + 1) / (degree_ + 1);
}

std::vector<int> neighbourhood::bridges() const {
  auto ranks = is_mending_ ? partners() : std::vector<int>();
  std::erase_if(ranks, [&](int rank) { return !is_bridged(rank); });
  return ranks;
}

// It grows by one with each exchange of beacons, but only as far as the nearest peer that is
// absent.
int64_t neighbourhood::readiness() const {
  const int64_t all = settings_.diameter + 1;
  if (own_.phase != waiting)
    return all;
  int64_t ready = own_.model_request != 0 || own_.lacks_first_values ? 0 : all;
  for (const auto& [rank, other] : watched_)
    if (other.is_in_graph)
      ready = std::min(ready, is_met(rank) ? 1 + std::clamp<int64_t>(other.said.ready, 0, all) : 0);
  return ready;
}

bool neighbourhood::is_ready(bool has_listened, int founders) const {
  if (const auto& open = settings_.open) {
    const auto needed = open->needed.value_or(open->listed + founders);
    return vouched([](const beacon& said) { return said.phase != waiting; }) > 0 ||
           (directory_.is_listed(comm_.self().rank) && has_listened &&
            comm_.members().live(role::peer) + 1 >= needed);
  }
  if (readiness() > settings_.diameter ||
      vouched([](const beacon& said) { return said.phase != waiting; }) > 0)
    return true;
  const auto met = std::ssize(partners());
  // A neighbour that is copying a model shows that a run is under way.
  return has_listened && met > 0 && degree_ - met <= settings_.absent_max &&
         settings_.absent_max > 0 &&
         vouched([](const beacon& said) { return said.model_request != 0; }) == 0;
}

std::string neighbourhood::missing() const {
  std::vector<std::string> names;
  for (const auto& [rank, other] : watched_)
    if (!is_met(rank))
      names.push_back(to_string(member::peer(rank)));
  if (names.empty() && settings_.open)
    return "peers to join";
  return names.empty() ? "the neighbours of its neighbours" : config::listed(names, "and");
}

int64_t neighbourhood::vouched(const std::function<int64_t(const beacon&)>& claim) const {
  std::vector<int64_t> claims;
  for (const auto& [rank, other] : watched_)
    if (is_met(rank) && is_adjacent(rank))
      claims.push_back(claim(other.said));
  std::ranges::sort(claims, std::greater{});
  // With no more neighbours than may lie, there is nothing for it but to believe them all.
  const size_t place = std::clamp(degree_ - 1, 0, settings_.liars);
  return place < claims.size() ? claims[place] : 0;
}

void neighbourhood::anchor_all(int64_t step) {
  for (auto& [rank, other] : watched_)
    other.anchor = step;
}

} // namespace starling::gossip
