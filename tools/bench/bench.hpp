#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace starling::bench {

struct options {
  std::string part; ///< "updates", "wire", or empty for both.
  int64_t parameters = 25'000'000;
  bool cuda = false;
  bool json = false;
};

/// `starling bench`.
void run(const options& given);

struct contender {
  std::string name;
  std::function<void()> work;
};

struct timing {
  std::string name;
  std::vector<double> seconds; ///< Sorted.

  double median() const { return seconds[seconds.size() / 2]; }
};

/// Times the contenders in turn, round after round, so that all meet the same noise.
std::vector<timing> race(const std::vector<contender>& contenders);

/// The first is PyTorch's axpy. The others are whole server steps.
std::vector<timing> time_updates(const options& given);

/// A model there and back between two endpoints on loopback.
timing time_wire(const options& given);

} // namespace starling::bench
