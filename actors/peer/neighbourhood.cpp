#include <starling/actors/peer/neighbourhood.hpp>
#include <starling/config/text.hpp>

namespace starling::gossip {
namespace {

using enum beacon::stage;

/// All but what would make every transfer a piece of news.
auto gist_of(const beacon& news) {
  return std::tie(news.knows, news.phase, news.ready, news.anchor, news.is_late, news.model_request,
                  news.is_mending, news.is_bridge);
}

} // namespace

neighbourhood::neighbourhood(const settings& given, outlet& out, liveness_timing timing)
    : settings_(given), out_(out), timing_(timing) {
  for (const int rank : given.graph.neighbours(out.self().rank))
    watched_[rank].is_in_graph = true;
  degree_ = static_cast<int>(watched_.size());
}

// -- Hearing --------------------------------------------------------------------------------------

neighbour* neighbourhood::hear(const envelope& head) {
  const int rank = head.from.rank;
  const auto found = watched_.find(rank);
  if (found == watched_.end())
    return nullptr;
  auto& other = found->second;
  const bool has_restarted = head.incarnation != other.incarnation;
  // Incarnations have no order. If we took the wrong one for the newer, it will fall silent.
  if (has_restarted
          ? head.incarnation == other.replaced_incarnation && other.state == presence::live
          : other.state == presence::left || other.state == presence::finished)
    return nullptr;
  other.silent_ticks = 0;
  if (!has_restarted && other.state == presence::live)
    return &other;
  changes_.push_back({.rank = rank, .has_restarted = has_restarted});
  if (has_restarted) {
    other = {.is_in_graph = other.is_in_graph,
             .incarnation = head.incarnation,
             .replaced_incarnation = other.incarnation,
             .is_late = own_.phase != waiting};
  }
  other.state = presence::live;
  other.anchor = own_.step;
  other.is_owed_beacon = true;
  return &other;
}

void neighbourhood::hear(const beacon& news) {
  watched_.try_emplace(news.head.from.rank); // It is looking for the next live rank, or has been.
  auto* other = hear(news.head);
  if (other == nullptr || news.number <= other->said.number)
    return;
  if (news.knows != out_.incarnation()) {
    other->is_owed_beacon = true;
    return;
  }
  other->said = news;
  is_mending_ |= news.is_mending;
  if (news.phase == retired) {
    other->has_retired = true;
    drop(news.head.from.rank, presence::left);
  }
}

void neighbourhood::hear(const transfer_ack& news) {
  if (auto* other = hear(news.head); other != nullptr && news.receiver == out_.incarnation())
    for (auto& lost : other->transfers.hear(news))
      out_.send(news.head.from, std::move(lost));
}

bool neighbourhood::hear(transfer arrival) {
  auto* other = hear(arrival.head);
  return other == nullptr || arrival.receiver != out_.incarnation() ||
         other->transfers.receive(std::move(arrival));
}

void neighbourhood::hear_farewell(const envelope& head, presence state) {
  if (hear(head) != nullptr)
    drop(head.from.rank, state);
  else if (const auto other = watched_.find(head.from.rank);
           other != watched_.end() && other->second.incarnation == head.incarnation)
    other->second.has_retired = false;
}

void neighbourhood::drop(int rank, presence state) {
  auto& other = watched_.at(rank);
  other.state = state;
  is_mending_ |= state != presence::finished;
  changes_.push_back({.rank = rank, .now = state});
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
    const bool is_expected =
        other.state == presence::live ||
        (other.state == presence::absent && (own_.phase != waiting || is_mending_));
    other.silent_ticks += is_expected || other.state != presence::absent ? 1 : 0;
    if (is_expected && timing_.outlasts(other.silent_ticks, timing_.timeout))
      drop(rank, presence::lost);
  }
}

void neighbourhood::nudge() {
  for (auto& [rank, other] : watched_)
    if (other.state == presence::live)
      other.transfers.nudge();
}

// -- Speaking -------------------------------------------------------------------------------------

void neighbourhood::mend() {
  const int size = settings_.graph.size();
  const int self = out_.self().rank;
  int next = (self + 1) % size;
  while (next != self && (is_gone(next) || (watched_.contains(next) && watched_.at(next).lags)))
    next = (next + 1) % size;
  bridge_.reset();
  if (next == self || settings_.graph.ever_sends(self, next))
    return;
  bridge_ = next;
  watched_.try_emplace(next);
}

void neighbourhood::speak(standing own) {
  own_ = own;
  if (is_mending_)
    mend();
  const int64_t ready = readiness();
  for (auto& [rank, other] : watched_) {
    if (own.phase == waiting) // Peers that resume agree on a step before they start.
      other.anchor = own.step;
    const beacon news{.number = beacons_ + 1,
                      .knows = other.incarnation,
                      .phase = own.phase,
                      .ready = ready,
                      .anchor = other.anchor,
                      .sent = other.transfers.last_sent(),
                      .is_late = other.is_late,
                      .model_request = own.model_request,
                      .is_mending = is_mending_,
                      .is_bridge = is_bridge_to(rank),
                      .step = own.step,
                      .age = {own.age}};
    if (std::exchange(other.is_owed_beacon, false) || gist_of(news) != gist_of(other.told)) {
      ++beacons_;
      out_.send(member::peer(rank), other.told = news);
    }
    if (auto ack = other.transfers.take_ack()) {
      ack->receiver = other.incarnation;
      out_.send(member::peer(rank), *ack);
    }
  }
}

void neighbourhood::post(int rank, transfer next) {
  auto& other = watched_.at(rank);
  next.receiver = other.incarnation;
  out_.send(member::peer(rank), other.transfers.post(std::move(next)));
}

// -- How things stand -----------------------------------------------------------------------------

bool neighbourhood::is_gone(int rank) const {
  const auto found = watched_.find(rank);
  return found != watched_.end() && found->second.state != presence::absent &&
         found->second.state != presence::live;
}

bool neighbourhood::is_bridged(int rank) const {
  if (is_bridge_to(rank))
    return true;
  // Only the nearest rank before this one can be right to ask, so a liar cannot push its way in.
  // One that has lagged does not count: the asker may find that it still does.
  const int size = settings_.graph.size();
  const auto gap = [&](int other) { return (out_.self().rank - other + size) % size; };
  return watched_.at(rank).said.is_bridge && std::ranges::none_of(watched_, [&](const auto& item) {
           return item.second.is_met() && !item.second.has_lagged && gap(item.first) < gap(rank);
         });
}

bool neighbourhood::is_adjacent(int rank) const {
  const auto found = watched_.find(rank);
  return found != watched_.end() && found->second.state == presence::live &&
         (found->second.is_in_graph || is_bridged(rank));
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
      ready =
          std::min(ready, other.is_met() ? 1 + std::clamp<int64_t>(other.said.ready, 0, all) : 0);
  return ready;
}

bool neighbourhood::is_ready(bool has_listened) const {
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
    if (!other.is_met())
      names.push_back(to_string(member::peer(rank)));
  return names.empty() ? "the neighbours of its neighbours" : config::listed(names, "and");
}

int64_t neighbourhood::vouched(const std::function<int64_t(const beacon&)>& claim) const {
  std::vector<int64_t> claims;
  for (const auto& [rank, other] : watched_)
    if (other.is_met() && is_adjacent(rank))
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
