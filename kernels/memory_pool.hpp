#pragma once

#include <cstddef>
#include <memory>

#include <starling/kernels/device.hpp>

namespace starling::kernels {

/// Uninitialised memory, aligned for SIMD, that returns to a pool with its last owner. A run asks
/// for the same few sizes at every step, and a fresh page costs more than the update written to it.
/// Throws if the device is out of memory. Thread-safe.
std::shared_ptr<void> borrow_memory(size_t bytes, device where);

} // namespace starling::kernels
