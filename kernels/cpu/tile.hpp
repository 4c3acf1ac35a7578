#pragma once

#include <cstddef>
#include <memory>

#include <starling/kernels/memory_pool.hpp>

namespace starling::kernels::cpu {

constexpr size_t cache_line_bytes = 64;

/// The columns that a thread works on at a time: few, so that those of all rows stay in its cache.
constexpr size_t tile_width = 128;

/// Uninitialised room for `tile_width` values of each of some rows, aligned for SIMD.
template <class T>
class tile {
public:
  /// With a cache line to spare, or the values of a column would compete for a few cache sets.
  static constexpr size_t stride = tile_width + cache_line_bytes / sizeof(T);

  explicit tile(size_t rows) : memory_(borrow_memory(rows * stride * sizeof(T), {})) {}

  T* operator[](size_t row) const { return static_cast<T*>(memory_.get()) + row * stride; }

private:
  std::shared_ptr<void> memory_;
};

} // namespace starling::kernels::cpu
