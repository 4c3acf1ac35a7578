#pragma once

#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <starling/actors/protocol/admissions.hpp>
#include <starling/actors/protocol/votes.hpp>

namespace starling {

/// From an operator or a newcomer, by way of the node.
struct admission_order {
  enum class kind : uint8_t { invite, join, evict };

  kind what = kind::join;
  std::string id;     ///< Its answer has the same.
  token_record token; ///< To `join`, only the digest.
  std::string node;   ///< To `evict`.
  int64_t time = 0;   ///< In seconds since 1970.
  uint64_t nonce = 0; ///< The first order's becomes the id of the `admissions`.
};

/// Comes once every server that could take over has what the order has changed.
struct admission_answer {
  std::string id;
  std::optional<std::string> objection;
  std::string node; ///< The newcomer's name.
};

/// What a server or a peer must not forget in a restart, however old its checkpoint is.
struct member_records {
  admissions admitted;
  voter_roll roll;

  bool operator==(const member_records&) const = default;
};

/// Where the servers or peers of a process leave their records and answers for their node. It
/// outlives their restarts. Thread-safe.
class admission_desk {
public:
  struct contents {
    std::map<int, member_records> records; ///< By rank, as is the next.
    std::map<int, bool> is_admitting;
    std::vector<admission_answer> answers;
  };

  member_records records_of(int rank) {
    const std::scoped_lock lock(mutex_);
    return contents_.records[rank];
  }

  /// Calls `action` with the contents.
  template <class Action>
  void change(Action action) {
    const std::scoped_lock lock(mutex_);
    action(contents_);
    has_news_ = true;
  }

  /// The contents, if they have changed since the last call. Each answer comes once.
  std::optional<contents> take_news() {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_news_, false))
      return std::nullopt;
    return contents{contents_.records, contents_.is_admitting,
                    std::exchange(contents_.answers, {})};
  }

private:
  std::mutex mutex_;
  contents contents_;
  bool has_news_ = false;
};

} // namespace starling
