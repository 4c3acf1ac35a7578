#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/event.hpp>
#include <starling/kernels/cuda/gpu_scope.hpp>
#include <starling/kernels/cuda/staging.hpp>

namespace starling::kernels::cuda {
namespace {

bool has_found_room(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return false;
  }
  check(status, "allocate memory");
  return true;
}

/// Makes the stream of `later` wait for what is on that of `earlier`.
void order_gpus(device earlier, device later) {
  const gpu_scope first(earlier);
  const event done(first.stream());
  const gpu_scope second(later);
  done.hold_up(second.stream());
}

void copy_between_gpus(void* to, device to_device, const void* from, device from_device,
                       size_t bytes) {
  order_gpus(from_device, to_device);
  const gpu_scope gpu(to_device);
  check(cudaMemcpyPeerAsync(to, to_device.gpu, from, from_device.gpu, bytes, gpu.stream()),
        "copy between GPUs");
  order_gpus(to_device, from_device); // Or the source could be reused before it has been read.
}

} // namespace

void* allocate(size_t bytes, device where) {
  const gpu_scope gpu(where);
  void* block = nullptr;
  return has_found_room(cudaMalloc(&block, bytes)) ? block : nullptr;
}

void release(void* block, device where) {
  const gpu_scope gpu(where);
  check(cudaFree(block), "free memory");
}

void* allocate_pinned(size_t bytes, device user) {
  const gpu_scope gpu(user);
  void* block = nullptr;
  return has_found_room(cudaHostAlloc(&block, bytes, cudaHostAllocPortable)) ? block : nullptr;
}

void release_pinned(void* block, device user) {
  const gpu_scope gpu(user);
  check(cudaFreeHost(block), "free pinned memory");
}

void copy(void* to, device to_device, const void* from, device from_device, size_t bytes) {
  if (!from_device.is_cuda()) {
    upload(gpu_scope(to_device), to, from, bytes);
  } else if (to_device.is_cuda()) {
    copy_between_gpus(to, to_device, from, from_device, bytes);
  } else {
    const gpu_scope gpu(from_device);
    start_download(gpu, to, from, bytes);
    gpu.wait();
  }
}

void clear(void* block, size_t bytes, device where) {
  const gpu_scope gpu(where);
  check(cudaMemsetAsync(block, 0, bytes, gpu.stream()), "clear memory");
}

} // namespace starling::kernels::cuda
