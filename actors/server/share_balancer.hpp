#pragma once

#include <map>
#include <span>
#include <vector>

#include <starling/config/member.hpp>

namespace starling {

/// The shares that let owners with these bandwidths finish soonest. With n senders, the owner of a
/// share f moves 1 + (n − 2)·f gradients each way, as in Hivemind.
std::vector<double> balanced_shares(std::span<const double> bandwidths, size_t senders);

/// Learns how fast each owner's link is, and moves the shares when that would clearly pay.
class share_balancer {
public:
  /// For each of the `owners`, which are among so many senders. They add up to 1.
  const std::vector<double>& shares_of(const std::vector<member>& owners, size_t senders);

  /// Takes how long each owner of the last `shares_of` took to send its own gradient, or 0.
  void note_round(std::span<const double> seconds);

  void forget(member owner) { bandwidths_.erase(owner); }

private:
  double load_of(double share) const { return 1 + (static_cast<double>(senders_) - 2) * share; }
  void balance();

  std::vector<member> owners_;
  size_t senders_ = 0;
  std::vector<double> shares_;
  std::map<member, double> bandwidths_;           ///< In gradients a second.
  std::map<member, std::vector<double>> samples_; ///< Of those, in the last `rounds_`.
  size_t rounds_ = 0;
};

} // namespace starling
