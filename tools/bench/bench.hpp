#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace starling::bench {

constexpr int64_t aggregation_parameters = 4'000'000;
constexpr int aggregation_rows = 16;
constexpr int aggregation_faulty = 3;

struct options {
  std::string part; ///< "updates", "wire", "aggregation", or empty for the first two.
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

struct rounds {
  int warm_up = 4;
  int timed = 15;
};

/// For work that takes seconds.
constexpr rounds few_rounds{.warm_up = 1, .timed = 3};

/// Times the contenders in turn, round after round, so that all meet the same noise.
std::vector<timing> race(const std::vector<contender>& contenders, rounds count = {});

/// The first is PyTorch's axpy. The others are whole server steps.
std::vector<timing> time_updates(const options& given);

/// A model there and back between two endpoints on loopback.
timing time_wire(const options& given);

struct aggregation_timings {
  struct duel {
    timing pytorch;
    timing starling;
  };

  struct stage {
    timing time;
    double scratch_gradients; ///< The most tensor memory that it held at once, its result included.
  };

  std::vector<duel> kernels;
  std::vector<stage> stages;
};

/// The kernels beside the same operations in PyTorch, and then each rule and pre-aggregator.
aggregation_timings time_aggregation(const options& given);

} // namespace starling::bench
