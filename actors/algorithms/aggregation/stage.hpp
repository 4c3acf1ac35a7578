#pragma once

#include <optional>
#include <string>

#include <starling/actors/algorithms/aggregation/random_draws.hpp>
#include <starling/config/document.hpp>
#include <starling/kernels/row_math.hpp>

// The two kinds of stage in a robust aggregation. Each takes n finite rows x_i, at most f of them
// faulty, and settles every tie in favour of the earlier row. A stage never changes once it is made
// from its keys.

namespace starling::robust {

using kernels::matrix;
using kernels::mix;
using kernels::row_set;

/// What a stage knows beside its rows.
struct context {
  int faulty = 0;
  int trusted_row = 0; ///< For a rule with a `pivot`.
  tensor previous;     ///< The last result, for a rule that `remembers`; empty at first.
  random_draws* draws = nullptr;
};

/// Makes one vector of the rows.
class rule {
public:
  virtual ~rule() = default;

  virtual tensor apply(const row_set& rows, const context& round) const = 0;

  /// The least n. Unless it is always 1, it rises with each faulty row: the screen lowers n and f
  /// together, and that must not break it.
  virtual int rows_needed(int faulty) const { return 2 * faulty + 1; }

  /// Any other reason to refuse that many rows, worded to follow the rule's name.
  virtual std::optional<std::string> objection(int /*rows*/, int /*faulty*/) const {
    return std::nullopt;
  }

  /// The sender whose row the rule takes to be honest, if there is one.
  virtual std::optional<int> pivot() const { return std::nullopt; }

  virtual bool remembers() const { return false; }

  /// Whether it needs only a slice of each row for that slice of its result, and their distances.
  virtual bool works_on_slices() const { return !remembers(); }

  /// Whether it outvotes values coordinate by coordinate, and so any that few rows have.
  virtual bool is_coordinate_wise() const { return false; }
};

class coordinate_rule : public rule {
public:
  bool is_coordinate_wise() const final { return true; }
};

inline int read_pivot(const config::section& keys) {
  return static_cast<int>(keys.get("pivot", config::whole{.max = kernels::rows_max - 1}, 0));
}

/// Replaces the rows by mixes of them, on which the rule does better.
class pre_aggregator {
public:
  virtual ~pre_aggregator() = default;

  virtual row_set apply(const row_set& rows, const context& round) const = 0;

  /// The least n for which it works, and gives the next stage `rows_after` rows.
  virtual int rows_needed(int rows_after, int /*faulty*/) const { return rows_after; }

  virtual int rows_made_from(int rows) const { return rows; }

  /// Whether row i of the result still stands for sender i.
  virtual bool keeps_senders() const { return true; }
};

} // namespace starling::robust
