#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include <starling/kernels/device.hpp>

namespace starling::kernels {

/// ASan sees an overflow or a late use only if a block has its exact size, and is freed at once.
#ifdef __SANITIZE_ADDRESS__
constexpr bool reuses_memory = false;
#else
constexpr bool reuses_memory = true;
#endif

/// Uninitialised memory, aligned for SIMD, that returns to a pool with its last owner. A run asks
/// for the same few sizes at every step, and a fresh page costs more than the update written to it.
/// Throws if the device is out of memory even once the pool has freed its idle blocks. Thread-safe.
std::shared_ptr<void> borrow_memory(size_t bytes, device where);

/// The same, of host memory that a GPU copies to and from without the host's help. If no more can
/// be pinned it is ordinary memory, whose copies are only slower.
std::shared_ptr<void> borrow_pinned_memory(size_t bytes, device user);

/// The most bytes that were on loan at once while `work` ran, beyond those on loan before. Loans to
/// other threads count too, and only one such measurement may run at a time.
size_t bytes_borrowed_by(const std::function<void()>& work);

} // namespace starling::kernels
