#pragma once

#include <map>

#include <starling/actors/protocol/messages.hpp>
#include <starling/config/text.hpp>

namespace starling {

/// The `stop`s of servers that may lie. The run is over once more agree on that than may lie.
class stop_votes {
public:
  explicit stop_votes(int faulty) : faulty_(faulty) {}

  void add(const stop& vote) { votes_[vote.head.from.rank] = ending_of(vote); }

  /// For a server that has started again.
  void forget(int server) { votes_.erase(server); }

  /// A liar cannot turn another's Ctrl-C into success, nor its success into a failure.
  std::optional<ending> decision() const {
    const auto count = [&](run_status status) {
      return std::ranges::count_if(votes_,
                                   [&](const auto& vote) { return vote.second.status == status; });
    };
    const auto finished = count(run_status::finished);
    if (finished > faulty_)
      return ending{};
    if (std::ssize(votes_) - finished <= faulty_)
      return std::nullopt;
    if (count(run_status::interrupted) > faulty_)
      return ending{.status = run_status::interrupted};
    std::vector<std::string> reasons;
    for (const auto& [server, vote] : votes_)
      if (vote.status != run_status::finished)
        reasons.push_back(to_string(member::server(server)) + " (" + vote.reason_or_status() + ")");
    return ending{.status = run_status::failed,
                  .reason = config::listed(reasons, "and") + " have stopped"};
  }

private:
  int faulty_;
  std::map<int, ending> votes_;
};

} // namespace starling
