#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include <starling/actors/server/election.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

/// It takes so many changes in a row, none of them acknowledged, to fill a roll.
constexpr size_t electorates_max = 16;

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(static_cast<size_t>(count));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

bool is_among(int rank, const std::vector<int>& ranks) {
  return std::ranges::count(ranks, rank) > 0;
}

template <class Test>
bool is_majority(const std::vector<int>& ranks, Test agrees, bool wins_ties) {
  return 2 * std::ranges::count_if(ranks, agrees) + (wins_ties ? 1 : 0) > std::ssize(ranks);
}

} // namespace

election::election(communicator& comm, const registrar& admitted,
                   std::shared_ptr<admission_desk> desk, int listed, const duration& now)
    : comm_(comm),
      admitted_(admitted),
      desk_(std::move(desk)),
      now_(now),
      roll_(desk_->records_of(comm.self().rank).roll),
      highest_term_(roll_.stamp.term) {
  if (roll_.electorates.empty())
    roll_.electorates = {{first_ranks(comm.members().size(role::server)), first_ranks(listed)}};
}

// -- Hearing --------------------------------------------------------------------------------------

void election::hear(const packet& message) {
  const auto& head = head_of(message);
  const auto* alive = std::get_if<heartbeat>(&message);
  if (std::holds_alternative<leave>(message))
    voter_.note_farewell(head);
  if (alive != nullptr && alive->stands && head.from.kind == role::server)
    hear_candidate(head, *alive->stands);
  if (alive != nullptr && alive->votes)
    hear_vote(head.from, *alive->votes);
}

void election::hear_candidate(const envelope& head, const candidacy& theirs) {
  note_term(theirs.term);
  if (theirs.stamp > roll_.stamp && !theirs.electorates.empty()) {
    write({theirs.stamp, theirs.electorates});
    audience_.insert(head.from);
  }
  if (voter_.hear(head, theirs))
    audience_.insert(head.from);
}

void election::hear_vote(member from, const vote& theirs) {
  if (theirs.term < saved_state::count_max)
    note_term(theirs.term);
  const duration sent_at(theirs.echo);
  if (!is_standing_ || theirs.backs != comm_.incarnation() || sent_at < standing_since_ ||
      sent_at > now_)
    return;
  // The voter's promise began when the heartbeat arrived. A tick is left for clocks that differ.
  const auto until = sent_at + comm_.timing().timeout - comm_.timing().tick;
  if (auto& known = votes_[from]; until >= known.lasts_until)
    known = {theirs, until};
}

void election::tick() {
  voter_.tick();
  std::erase_if(votes_, [&](const auto& item) { return item.second.lasts_until <= now_; });
}

// -- Counting -------------------------------------------------------------------------------------

// A voter that knows of a newer roll may not be this roll's voter any more.
bool election::is_backed_by(member who) const {
  if (who == comm_.self())
    return voter_.current().backs == comm_.incarnation();
  const auto found = votes_.find(who);
  return found != votes_.end() && now_ < found->second.lasts_until &&
         found->second.content.stamp <= roll_.stamp;
}

bool election::is_quorum(const electorate& voters, const voter_test& agrees) const {
  auto servers = voters.servers;
  std::erase_if(servers, [&](int rank) {
    const auto server = member::server(rank);
    return admitted_.is_evicted(server) || !comm_.members().contains(server);
  });
  const auto server_agrees = [&](int rank) { return agrees(member::server(rank)); };
  if (std::ranges::all_of(servers, server_agrees))
    return true;
  // Before it restarted, this server may have promised its own vote to another.
  if (!is_among(comm_.self().rank, servers) || !comm_.has_listened())
    return false;
  const bool wins_ties = servers.front() == comm_.self().rank;
  const auto worker_agrees = [&](int rank) { return agrees(member::worker(rank)); };
  return voters.workers.empty() ? is_majority(servers, server_agrees, wins_ties)
                                : is_majority(voters.workers, worker_agrees, wins_ties);
}

bool election::is_quorum(const voter_test& agrees) const {
  return std::ranges::all_of(roll_.electorates,
                             [&](const electorate& voters) { return is_quorum(voters, agrees); });
}

bool election::has_lease() const {
  return is_standing_ && is_backed_by(comm_.self()) &&
         is_quorum([&](member who) { return is_backed_by(who); });
}

bool election::is_in_every_quorum(const voter_test& is_one) const {
  const auto is_other = [&](int rank) { return rank != comm_.self().rank; };
  const auto has_enough = [&](const electorate& voters) {
    return voters.workers.empty() ||
           is_majority(
               voters.workers, [&](int rank) { return is_one(member::worker(rank)); },
               !voters.servers.empty() && !is_other(voters.servers.front()));
  };
  return std::ranges::none_of(successors(), is_other) ||
         std::ranges::all_of(roll_.electorates, has_enough);
}

bool election::has_roll(member who) const {
  return who == comm_.self() || (is_backed_by(who) && votes_.at(who).content.stamp == roll_.stamp);
}

std::vector<int> election::successors() const {
  std::vector<int> ranks;
  for (const auto& voters : roll_.electorates)
    for (const int rank : voters.servers)
      if (!admitted_.is_evicted(member::server(rank)))
        ranks.push_back(rank);
  return ranks;
}

// -- Standing -------------------------------------------------------------------------------------

void election::review(bool is_standing, const voter_test& is_in_step) {
  if (std::exchange(is_standing_, is_standing) != is_standing) {
    standing_since_ = now_;
    votes_.clear();
    has_news_ = true;
  }
  voter_.hear({.from = comm_.self(), .incarnation = comm_.incarnation()}, own_candidacy());
  if (const bool was_elected = std::exchange(is_elected_, has_lease());
      is_elected_ && !was_elected) {
    term_ = ++highest_term_;
    has_news_ = true;
  }
  // The next holder learns of this term from a voter that both have, and so takes a later one.
  const auto knows_term = [&](member who) {
    return who == comm_.self() || (is_backed_by(who) && votes_.at(who).content.term >= term_);
  };
  if (is_elected_ && is_quorum(knows_term))
    update_roll(is_in_step);
}

electorate election::wanted_electorate(const voter_test& is_in_step) const {
  const auto& members = comm_.members();
  const auto& last = roll_.electorates.back();
  electorate wanted{.servers = {comm_.self().rank}, .workers = last.workers};
  for (const auto server : members.live_others(role::server))
    if (is_among(server.rank, last.servers) ||
        (is_backed_by(server) && admitted_.is_shared_with(server.rank)))
      wanted.servers.push_back(server.rank);
  std::erase_if(wanted.workers, [&](int rank) { return !members.is_live(member::worker(rank)); });
  if (wanted.workers.size() < voting_workers_max)
    for (const auto worker : members.live_others(role::worker))
      if (is_in_step(worker) && !is_among(worker.rank, last.workers))
        wanted.workers.push_back(worker.rank);
  wanted.workers.resize(std::min(wanted.workers.size(), voting_workers_max));
  return wanted;
}

void election::update_roll(const voter_test& is_in_step) {
  const auto has_it = [&](member who) { return has_roll(who); };
  auto next = roll_.electorates;
  if (const auto wanted = wanted_electorate(is_in_step);
      wanted != next.back() && next.size() < electorates_max)
    next.push_back(wanted);
  else if (roll_.stamp.term == term_ && is_quorum(has_it))
    next = {next.back()};
  if (next != roll_.electorates || roll_.stamp.term != term_) {
    write({{term_, roll_.stamp.serial + 1}, std::move(next)});
    has_news_ = true;
  }
  if (published_ != roll_.stamp &&
      std::ranges::all_of(roll_.electorates.back().servers,
                          [&](int rank) { return has_roll(member::server(rank)); })) {
    published_ = roll_.stamp;
    has_news_ = true;
  }
}

void election::retire() {
  if (auto voters = roll_.electorates.back(); has_lease() && roll_.stamp.term == term_ &&
                                              roll_.electorates.size() == 1 &&
                                              voters.servers.size() > 1) {
    std::erase(voters.servers, comm_.self().rank);
    write({{term_, roll_.stamp.serial + 1}, {voters}});
  }
  review(false);
}

void election::write(voter_roll next) {
  roll_ = std::move(next);
  desk_->change([&](auto& desk) { desk.records[comm_.self().rank].roll = roll_; });
}

// -- Speaking -------------------------------------------------------------------------------------

candidacy election::own_candidacy() const {
  return {.is_standing = is_standing_, .sent_at = now_.count(), .term = term_};
}

heartbeat election::signed_for(member to, heartbeat message) const {
  auto& own = message.stands.emplace(own_candidacy());
  own.stamp = to.kind == role::server ? roll_.stamp : published_;
  if (to.kind != role::server)
    return message;
  if (roll_.stamp != roll_stamp{})
    own.electorates = roll_.electorates;
  message.votes = voter_.current();
  message.votes->stamp = roll_.stamp;
  message.votes->term = highest_term_;
  return message;
}

std::vector<member> election::take_audience() {
  if (std::exchange(has_news_, false)) {
    for (const auto server : comm_.members().live_others(role::server))
      audience_.insert(server);
    for (const auto& voters : roll_.electorates)
      for (const int rank : voters.workers)
        if (comm_.members().is_live(member::worker(rank)))
          audience_.insert(member::worker(rank));
  }
  std::vector<member> all(audience_.begin(), audience_.end());
  audience_.clear();
  return all;
}

std::string election::missing() const {
  std::set<std::string> names;
  for (const int rank : successors())
    if (!is_backed_by(member::server(rank)))
      names.insert(to_string(member::server(rank)));
  return fmt::format(
      "the vote of {}, or those of most of the voting workers (start them or, if a server is gone "
      "for good, evict its node with `starling control --evict`)",
      config::listed(std::vector(names.begin(), names.end()), "and"));
}

} // namespace starling
