#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <starling/kernels/tensor.hpp>

namespace starling::bench {

constexpr int64_t aggregation_parameters = 4'000'000;
constexpr int aggregation_rows = 16;
constexpr int aggregation_faulty = 3;

struct options {
  std::string part; ///< Empty for "updates" and "wire".
  int64_t parameters = 25'000'000;
  bool cuda = false;
  bool json = false;
};

/// `starling bench`.
void run(const options& given);

device device_for(const options& given);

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

/// All that a server does for a push under these settings: the checks, the rule, the optimizer and
/// a new snapshot.
contender server_step(const options& given, device where, std::string name,
                      const std::vector<std::string>& assignments);

/// The first is PyTorch's axpy. The others are whole server steps.
std::vector<timing> time_updates(const options& given);

/// A model there and back between two endpoints on loopback: plain, and under TLS.
std::vector<timing> time_wire(const options& given);

struct duel {
  timing pytorch;
  timing starling;
};

/// What `keys` of [aggregation] make of `rows`, which must outlive it.
contender aggregation_step(const std::string& keys, std::span<const tensor> rows);

/// Those that side_by_side.py sets against their peers.
std::vector<timing> time_headline_kernels(const options& given);

struct aggregation_timings {
  struct stage {
    timing time;
    double scratch_gradients; ///< The most tensor memory that it held at once, its result included.
  };

  std::vector<duel> kernels;
  std::vector<stage> stages;
};

/// The kernels beside the same operations in PyTorch, and then each rule and pre-aggregator.
aggregation_timings time_aggregation(const options& given);

struct compression_timings {
  std::vector<duel> duels;    ///< Top-k, and a server's whole `true_topk` step.
  std::vector<timing> inputs; ///< Top-k of random values, and then of awkward ones.
  std::vector<timing> codecs;
};

/// With k at 1% of the parameters.
compression_timings time_compression(const options& given);

/// The parts that are in libstarling_torch.so. Its `starling_torch_benchmarks` returns this.
struct against_libtorch {
  decltype(&bench::time_updates) time_updates;
  decltype(&bench::time_headline_kernels) time_headline_kernels;
  decltype(&bench::time_aggregation) time_aggregation;
  decltype(&bench::time_compression) time_compression;
};

} // namespace starling::bench
