#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include <starling/config/cluster.hpp>

namespace starling {

struct example_set {
  /// Row after row. Pixels stay bytes until they are batched, which takes a quarter of the memory.
  std::variant<std::vector<uint8_t>, std::vector<float>> inputs;
  std::vector<float> targets; ///< A class's number, or the value to predict.

  int64_t size() const { return std::ssize(targets); }
};

/// A pixel p enters the model as (p/255 − mean)/deviation.
struct pixel_scale {
  double mean = 0;
  double deviation = 1;
};

struct dataset {
  std::vector<int64_t> shape; ///< Of one input.
  int64_t classes = 0;        ///< 0 for regression.
  std::optional<pixel_scale> scale;
  example_set train;
  example_set test;
  bool has_integer_inputs = false; ///< Such as tokens, which a model of the user's gets as int64.

  int64_t features() const;

  /// Writes the inputs and the targets of these rows of `from`, one after another.
  void gather(const example_set& from, std::span<const int64_t> rows, float* inputs,
              float* targets) const;

  /// A checksum of the training set, by which nodes confirm that they hold the same one.
  uint64_t fingerprint() const;
};

} // namespace starling
