#pragma once

#include <starling/actors/algorithms/aggregation/aggregator.hpp>
#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// How a server turns gradients into one, and how many of them may be lies.
class robust_aggregation {
public:
  /// None: the mean, among workers that are all trusted.
  robust_aggregation() = default;

  /// Reads the rule with its keys, and settles how many may lie if the file does not say.
  static robust_aggregation read(const config::section& keys, const config::cluster& cluster);

  /// Whether workers are distrusted at all.
  bool is_on() const { return faulty_ > 0 || !rule_.is_plain_mean(); }
  int faulty() const { return faulty_; }
  const aggregator& rule() const { return rule_; }

  /// The fewest rows that the rule may be applied to.
  int rows_needed() const { return rule_.rows_needed(faulty_); }

  /// How many of so many workers must say the same for it to be believed.
  int votes_needed(int workers) const { return is_on() ? std::max(faulty_, workers / 2) + 1 : 1; }

  /// The rows are in the order of their workers, and include that of the rule's pivot.
  aggregate combine(std::span<const admitted_row> rows, int64_t round);

  /// What one slice of the rows gives.
  struct slice_result {
    tensor gradient; ///< Empty if the rule needs more distances than it has been given.
    /// Then this slice's share in the next of those. Else in those of the rows from the result.
    std::vector<double> squares;
  };

  /// For finite slices, with f lowered for the rows that were not. `known` are the squared
  /// distances between whole rows that the rule has asked for so far, one after the other.
  slice_result combine_slices(std::span<const admitted_row> rows, int faulty, int64_t round,
                              std::span<const double> known);

  void save(saved_state& out) const { rule_.save(out); }
  void restore(const saved_state& in, const tensor& like) { rule_.restore(in, like); }

private:
  std::optional<tensor> apply(std::span<const admitted_row> rows, int faulty, int64_t round,
                              kernels::distance_reducer reducer = {});

  aggregator rule_;
  int faulty_ = 0;
  uint64_t seed_ = 0;
  bool is_over_senders_ = false; ///< As for `mean_of`.
};

/// How odd each row is, from 0 to 1: by what share its distance from the aggregate exceeds the
/// median distance. A row that is not finite gets 1.
std::vector<double> oddness_of(std::span<const admitted_row> rows, const tensor& result);
/// The same from the squared distances of the finite rows.
std::vector<double> oddness_of(std::span<const admitted_row> rows,
                               const std::vector<double>& squares);

} // namespace starling
