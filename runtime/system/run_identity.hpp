#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace starling {

/// Tells a run from every other, and stays when it is resumed. Files from before there were ids
/// are of run 0.
using run_id = uint64_t;

/// As 16 hexadecimal digits.
std::string to_hex(run_id id);
std::optional<run_id> parse_run_id(std::string_view text);

/// Which run an owner is part of. An owner is a node with servers or peers, which own a model.
struct run_claim {
  run_id id = 0;
  bool is_settled = false;
  bool is_binding = false; ///< It refuses an owner that has settled on another id.

  bool operator==(const run_claim&) const = default;
};

/// Which run a node is part of. Thread-safe.
///
/// Each owner proposes an id when it starts afresh, and the owners go over to the lowest. An
/// owner's id is settled once it trains, saves or resumes, and a settled id wins over any proposal.
/// A node with only workers follows the owners.
///
/// An owner that has only resumed, and not yet trained, may have the checkpoint of another
/// experiment, so it and an owner with another settled id refuse each other. Two that have both
/// trained are halves of one run that began apart, and take the lower id. Where owners may lie
/// nobody is refused, and a owner goes over to an id that more than `liars` others have.
class run_identity {
public:
  run_identity(bool is_owner, int liars) : is_owner_(is_owner), liars_(liars) {}

  /// Has no effect on an id that is settled.
  void propose(run_id id);
  /// Settles on the id of a checkpoint. Returns false if another id is settled already.
  bool resume(run_id id);
  /// The id to put on a file.
  run_id settle();

  /// What this node tells others.
  run_claim claim() const;
  void hear(const std::string& owner, run_claim theirs);

private:
  const bool is_owner_;
  const int liars_;
  mutable std::mutex mutex_;
  run_id id_ = random_id();
  bool is_settled_ = false;
  bool is_untried_ = false; ///< The id is from a checkpoint, and has not been used since.
  std::map<std::string, run_claim> heard_; ///< By owner.

  static run_id random_id();
};

} // namespace starling
