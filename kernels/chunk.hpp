#pragma once

#include <cstddef>
#include <cstdint>

#include <starling/kernels/host_device.hpp>

namespace starling::kernels {

/// A rectangle of a matrix that lies in a flat tensor. Its places are numbered row by row.
struct chunk {
  static constexpr uint32_t size_max = 4096;

  size_t first = 0;
  size_t row_size = 0; ///< Of the matrix.
  uint32_t rows = 0;
  uint32_t columns = 0;
  uint32_t k = 0;          ///< How many of its values are to be kept, from 1 up to all…
  size_t first_result = 0; ///< …and how many of all the chunks before it.

  STARLING_HOST_DEVICE uint32_t size() const { return rows * columns; }
  STARLING_HOST_DEVICE size_t index_of(uint32_t place) const {
    return first + place / columns * row_size + place % columns;
  }
};

} // namespace starling::kernels
