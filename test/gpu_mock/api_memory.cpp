// CUDA's functions that allocate, fill and copy memory.

#include <cstring>
#include <iterator>

#include <starling/test/gpu_mock/device_memory.hpp>
#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/runtime_state.hpp>

namespace starling::test::gpu_mock {
namespace {

bool is_pageable(const void* address, size_t bytes) {
  if (gpu_holding(address) >= 0)
    return false;
  const auto* first = static_cast<const std::byte*>(address);
  const auto& blocks = the_runtime().pinned_blocks;
  const auto after = blocks.upper_bound(first);
  if (after == blocks.begin())
    return true;
  const auto [start, size] = *std::prev(after);
  if (first < start + size && first + bytes > start + size)
    fault("a copy is out of bounds in pinned memory");
  return first >= start + size;
}

/// Where the bytes at a host's or a GPU's address really are.
void* reachable(const void* address, size_t bytes) {
  const int gpu = gpu_holding(address);
  return gpu < 0 ? const_cast<void*>(address)
                 : contents_at(reinterpret_cast<uintptr_t>(address), bytes, gpu);
}

void queue_copy(void* to, const void* from, size_t bytes, work_queue& queue) {
  auto& counts = the_machine().counts;
  counts.downloads += gpu_holding(to) < 0 ? 1 : 0;
  queue.push([=] { std::memcpy(reachable(to, bytes), reachable(from, bytes), bytes); });
  // Only with pinned memory does a copy return before it is done.
  if (is_pageable(to, bytes) || is_pageable(from, bytes)) {
    ++counts.pageable_copies;
    ++counts.blocking_calls;
    queue.end().reach();
  }
}

} // namespace

extern "C" {

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return api_call([&] {
    if (breaks_a_capture())
      return cudaErrorStreamCaptureUnsupported;
    ++the_machine().counts.allocations;
    const int gpu = current_gpu();
    const bool fits = bytes_allocated_on(gpu) + size <= the_machine().gpus[gpu].memory_bytes;
    *devPtr = fits ? allocate_on(gpu, size) : nullptr;
    return *devPtr != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaFree(void* devPtr) {
  return api_call([&] {
    if (breaks_a_capture())
      return cudaErrorStreamCaptureUnsupported;
    current_gpu();
    wait_for_device(gpu_holding(devPtr));
    free_on_gpu(devPtr);
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return api_call([&] {
    if (breaks_a_capture())
      return cudaErrorStreamCaptureUnsupported;
    ++the_machine().counts.allocations;
    current_gpu();
    if (!the_machine().can_pin_memory)
      return cudaErrorMemoryAllocation;
    auto* block = new std::byte[size];
    std::memset(block, 0xFF, size);
    the_runtime().pinned_blocks[block] = size;
    *pHost = block;
    return cudaSuccess;
  });
}

cudaError_t cudaFreeHost(void* ptr) {
  return api_call([&] {
    if (breaks_a_capture())
      return cudaErrorStreamCaptureUnsupported;
    auto* block = static_cast<std::byte*>(ptr);
    if (the_runtime().pinned_blocks.erase(block) == 0)
      fault("cudaFreeHost was given what is not a pinned block");
    wait_for_device(current_gpu());
    delete[] block;
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return api_call([&] {
    auto& target = stream_behind(stream);
    target.queue.push([=, gpu = target.gpu] {
      std::memset(contents_at(reinterpret_cast<uintptr_t>(devPtr), count, gpu), value, count);
    });
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return api_call([&] {
    auto& target = stream_behind(stream);
    const bool is_upload = kind == cudaMemcpyHostToDevice;
    if (gpu_holding(is_upload ? dst : src) != target.gpu || gpu_holding(is_upload ? src : dst) >= 0)
      fault("a copy is not between the host and its stream's GPU, in the direction that it names");
    queue_copy(dst, src, count, target.queue);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice,
                                size_t count, cudaStream_t stream) {
  return api_call([&] {
    if (gpu_holding(dst) != dstDevice || gpu_holding(src) != srcDevice)
      fault("a copy between GPUs names the wrong ones");
    queue_copy(dst, src, count, stream_behind(stream).queue);
    return cudaSuccess;
  });
}

} // extern "C"

} // namespace starling::test::gpu_mock
