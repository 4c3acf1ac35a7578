#include <algorithm>
#include <numeric>
#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/server/share_balancer.hpp>

namespace starling {
namespace {

constexpr size_t rounds_between_moves = 5;
/// Noise must not move the shares.
constexpr double gain_min = 1.3;
constexpr double seconds_saved_min = 0.1;

} // namespace

std::vector<double> balanced_shares(std::span<const double> bandwidths, size_t senders) {
  std::vector<double> shares(bandwidths.size());
  const auto others = static_cast<double>(senders) - 2;
  const auto total_within = [&](double time) {
    std::ranges::transform(bandwidths, shares.begin(),
                           [&](double rate) { return std::max(0.0, (time * rate - 1) / others); });
    return std::accumulate(shares.begin(), shares.end(), 0.0);
  };
  double early = 0;
  double late = (1 + others) / std::ranges::max(bandwidths);
  for (int halvings = 0; halvings < 50; ++halvings) {
    const double middle = (early + late) / 2;
    (total_within(middle) < 1 ? early : late) = middle;
  }
  const double total = total_within(late);
  for (double& share : shares)
    share /= total;
  return shares;
}

const std::vector<double>& share_balancer::shares_of(const std::vector<member>& owners,
                                                     size_t senders) {
  senders_ = senders;
  if (owners != owners_) {
    owners_ = owners;
    shares_.assign(owners.size(), 1 / static_cast<double>(owners.size()));
    balance();
  }
  return shares_;
}

void share_balancer::note_round(std::span<const double> seconds) {
  for (size_t index = 0; index < owners_.size(); ++index)
    if (seconds[index] > 0)
      samples_[owners_[index]].push_back(load_of(shares_[index]) / seconds[index]);
  if (++rounds_ < rounds_between_moves)
    return;
  for (const auto& [owner, rates] : std::exchange(samples_, {}))
    bandwidths_[owner] = lower_median(rates);
  rounds_ = 0;
  balance();
}

void share_balancer::balance() {
  std::vector<double> bandwidths;
  for (const auto owner : owners_)
    if (const auto known = bandwidths_.find(owner); known != bandwidths_.end())
      bandwidths.push_back(known->second);
  if (senders_ <= 2 || bandwidths.size() < owners_.size())
    return;
  const auto time_with = [&](const std::vector<double>& shares) {
    double longest = 0;
    for (size_t index = 0; index < shares.size(); ++index)
      longest = std::max(longest, load_of(shares[index]) / bandwidths[index]);
    return longest;
  };
  if (auto next = balanced_shares(bandwidths, senders_);
      time_with(shares_) >
      std::max(gain_min * time_with(next), time_with(next) + seconds_saved_min))
    shares_ = std::move(next);
}

} // namespace starling
