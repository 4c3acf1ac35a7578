#pragma once

#include <cmath>

#include <starling/kernels/tensor.hpp>
#include <starling/kernels/vector_math.hpp>

// All that the protocol knows of a model: flat tensors, and how long they are.

namespace starling {

/// The state that a forward pass changes and the optimizer does not, such as BatchNorm's. It is
/// small, and stays in host memory.
///
/// Beside a gradient, `reals` are the statistics of that batch alone and `integers` are increments.
/// The server keeps the running values: workers that each kept their own would, between them,
/// forget as many times more slowly as they are many.
struct buffer_set {
  tensor reals;
  tensor integers;
};

/// Stands for infinity in a buffer that starts so, such as the minimum that an observer has seen.
/// Real infinities mean that a worker has diverged. A mean of several may be off by a rounding.
constexpr float buffer_infinity = 3.3e38F;

inline bool stands_for_infinity(float value) {
  return std::abs(std::abs(value) - buffer_infinity) < 1e-5F * buffer_infinity;
}

struct weights {
  tensor parameters;
  buffer_set buffers;

  bool are_finite() const {
    return kernels::all_finite(parameters) && kernels::all_finite(buffers.reals);
  }
};

inline bool have_same_bits(const weights& one, const weights& other) {
  return have_same_bits(one.parameters, other.parameters) &&
         have_same_bits(one.buffers.reals, other.buffers.reals) &&
         have_same_bits(one.buffers.integers, other.buffers.integers);
}

struct flat_sizes {
  size_t parameters = 0;
  size_t real_buffers = 0;
  size_t integer_buffers = 0;

  static flat_sizes of(const weights& model) {
    return {.parameters = model.parameters.size(),
            .real_buffers = model.buffers.reals.size(),
            .integer_buffers = model.buffers.integers.size()};
  }

  size_t bytes() const {
    return (parameters + real_buffers) * sizeof(float) + integer_buffers * sizeof(int64_t);
  }

  /// Whether they have these sizes, and their types.
  bool fit(const buffer_set& buffers) const {
    return is(buffers.reals, real_buffers, dtype::float32) &&
           is(buffers.integers, integer_buffers, dtype::int64);
  }

  /// `values` are parameters, or a gradient.
  bool fit(const tensor& values, const buffer_set& buffers) const {
    return is(values, parameters, dtype::float32) && fit(buffers);
  }

private:
  static bool is(const tensor& given, size_t size, dtype type) {
    return given.size() == size && (size == 0 || given.type() == type);
  }
};

} // namespace starling
