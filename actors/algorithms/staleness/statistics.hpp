#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace starling {

struct staleness_summary {
  int64_t count = 0;
  double mean = 0;
  double deviation = 0; ///< Of the population: divided by `count`.
  double median = 0;
  double p90 = 0;
  double p99 = 0;
  int64_t max = 0;
  std::optional<double> pct_over_bound;
};

/// The staleness of every valid push, whether the rule took it or not, as a count for each τ.
class staleness_statistics {
public:
  void record(int64_t staleness, bool accepted);
  void merge(const staleness_statistics& other);

  /// Nothing if there are no samples.
  std::optional<staleness_summary> summarise(std::optional<int64_t> bound) const;

  /// How many accepted pushes had τ = 0, 1, …, last_bin.
  std::vector<int64_t> histogram(int64_t last_bin) const;

  /// Triples of τ, seen and accepted.
  std::vector<int64_t> save() const;
  void restore(const std::vector<int64_t>& triples);

private:
  struct counters {
    int64_t seen = 0;
    int64_t accepted = 0;
  };

  double sample_at(int64_t position) const;
  double quantile(double share, int64_t count) const;

  std::map<int64_t, counters> tallies_;
};

} // namespace starling
