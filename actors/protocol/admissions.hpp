#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace starling {

/// A token of `starling invite`, without its secret.
struct token_record {
  std::string digest; ///< Of the secret.
  std::string group;
  int64_t expires = 0; ///< In seconds since 1970.
  int64_t uses = 1;
  int64_t used = 0;
  int64_t first_number = 0; ///< The numbers that it has bought lie between these two.
  int64_t last_number = 0;
  bool is_void = false; ///< A node that it may have bought has been evicted.

  bool operator==(const token_record&) const = default;
};

struct group_numbering {
  std::string group;
  int64_t next = 0;

  bool operator==(const group_numbering&) const = default;
};

/// Whom a run lets in. It has nothing for each node that has joined, since a node's certificate
/// holds that. Everything in it only grows, so any two copies can be merged. The lists are sorted.
struct admissions {
  /// That have not expired.
  static constexpr size_t tokens_max = 4096;

  /// Certificates name one of these, so that those of another run are refused. There are several
  /// only if servers have begun apart.
  std::vector<uint64_t> ids;
  int64_t time = 0; ///< The latest that any order has had. Tokens that expire before it are gone.
  std::vector<token_record> tokens;
  std::vector<group_numbering> numbers;
  std::vector<std::string> evicted; ///< Nodes.

  bool operator==(const admissions&) const = default;

  void merge(const admissions& other);

  const token_record* token(const std::string& digest) const;

  /// Why that token admits nobody at the time `now`, if so.
  std::optional<std::string> objection_to(const std::string& digest, int64_t now) const;

  /// Uses a token that has no objection, and returns the newcomer's number in its group.
  int64_t spend(const std::string& digest);

  /// Also voids the tokens that the node may hold, if it is number so-and-so of an open `group`.
  void evict(const std::string& node, const std::string& group = {}, int64_t number = 0);

  bool is_evicted(const std::string& node) const;
};

} // namespace starling
