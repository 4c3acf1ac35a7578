#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include <starling/config/member.hpp>

namespace starling {

/// How an actor is doing, as far as a server or a peer knows.
struct actor_status {
  member who;
  std::string_view state; ///< A literal.
  duration silence{};
  std::optional<int64_t> steps; ///< Updates made, or gradients that went into one.
  std::optional<int64_t> bytes; ///< Sent.
  std::optional<int64_t> rejected;
  std::optional<double> staleness;
  std::optional<double> suspicion;
  std::optional<duration> computing; ///< These two are in all.
  std::optional<duration> waiting;
  std::optional<duration> step_time; ///< How long it has lately computed for each step.
};

struct status_report {
  actor_status own;
  std::vector<actor_status> others;
  int64_t step = 0;
  bool is_backup = false;
  std::optional<bool> is_mixing; ///< For a peer.
};

} // namespace starling
