// What servers and workers tell each other to keep a second primary from acting: see
// server/election.hpp.

#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

namespace starling {

/// Who has a vote, by rank. The first server, which is the one that wrote it, wins a tie.
struct electorate {
  std::vector<int> servers;
  std::vector<int> workers;

  bool operator==(const electorate&) const = default;
};

/// Orders the rolls that primaries have written.
struct roll_stamp {
  int64_t term = 0;
  int64_t serial = 0;

  auto operator<=>(const roll_stamp&) const = default;
};

/// A primary needs a quorum in each electorate. There are several while the voters change.
struct voter_roll {
  roll_stamp stamp;
  std::vector<electorate> electorates;

  bool operator==(const voter_roll&) const = default;
};

/// From a server: whether it asks for votes.
struct candidacy {
  bool is_standing = false;
  int64_t sent_at = 0; ///< On its own clock, in nanoseconds.
  int64_t term = 0;
  roll_stamp stamp;
  std::vector<electorate> electorates; ///< Only to servers.
};

/// From a server or a worker.
struct vote {
  uint64_t backs = 0; ///< The incarnation of a server, or 0.
  int64_t echo = 0;   ///< The last `sent_at` that it has heard from that server.
  int64_t term = 0;   ///< The highest that it has heard of…
  roll_stamp stamp;   ///< …and the newest roll.
};

} // namespace starling
