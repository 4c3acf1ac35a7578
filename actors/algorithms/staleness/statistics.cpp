#include <cmath>

#include <starling/actors/algorithms/staleness/statistics.hpp>

namespace starling {

void staleness_statistics::record(int64_t staleness, bool accepted) {
  auto& bin = tallies_[staleness];
  ++bin.seen;
  bin.accepted += accepted ? 1 : 0;
}

void staleness_statistics::merge(const staleness_statistics& other) {
  for (const auto& [staleness, bin] : other.tallies_) {
    tallies_[staleness].seen += bin.seen;
    tallies_[staleness].accepted += bin.accepted;
  }
}

std::optional<staleness_summary> staleness_statistics::summarise(
    std::optional<int64_t> bound) const {
  if (tallies_.empty())
    return std::nullopt;
  staleness_summary result{.max = tallies_.rbegin()->first};
  for (const auto& [staleness, bin] : tallies_)
    result.count += bin.seen;
  const auto mean_of = [&](auto measure) {
    double sum = 0;
    for (const auto& [staleness, bin] : tallies_)
      sum += measure(static_cast<double>(staleness)) * static_cast<double>(bin.seen);
    return sum / static_cast<double>(result.count);
  };
  result.mean = mean_of([](double tau) { return tau; });
  result.deviation = std::sqrt(mean_of([&](double tau) { return std::pow(tau - result.mean, 2); }));
  if (bound)
    result.pct_over_bound = mean_of(
        [limit = static_cast<double>(*bound)](double tau) { return tau > limit ? 100 : 0; });
  result.median = quantile(0.5, result.count);
  result.p90 = quantile(0.9, result.count);
  result.p99 = quantile(0.99, result.count);
  return result;
}

std::vector<int64_t> staleness_statistics::histogram(int64_t last_bin) const {
  std::vector<int64_t> bins(static_cast<size_t>(last_bin) + 1);
  for (const auto& [staleness, bin] : tallies_)
    if (staleness >= 0 && staleness <= last_bin)
      bins[static_cast<size_t>(staleness)] = bin.accepted;
  return bins;
}

std::vector<int64_t> staleness_statistics::save() const {
  std::vector<int64_t> triples;
  for (const auto& [staleness, bin] : tallies_)
    triples.insert(triples.end(), {staleness, bin.seen, bin.accepted});
  return triples;
}

void staleness_statistics::restore(const std::vector<int64_t>& triples) {
  for (size_t first = 0; first < triples.size(); first += 3)
    tallies_[triples[first]] = {.seen = triples[first + 1], .accepted = triples[first + 2]};
}

double staleness_statistics::sample_at(int64_t position) const {
  for (const auto& [staleness, bin] : tallies_) {
    position -= bin.seen;
    if (position < 0)
      return static_cast<double>(staleness);
  }
  return static_cast<double>(tallies_.rbegin()->first);
}

double staleness_statistics::quantile(double share, int64_t count) const {
  const double position = share * static_cast<double>(count - 1);
  const auto below = static_cast<int64_t>(position);
  return std::lerp(sample_at(below), sample_at(below + 1), position - static_cast<double>(below));
}

} // namespace starling
