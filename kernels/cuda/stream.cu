#include <cuda_runtime.h>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/launch.hpp>

namespace starling::kernels::cuda {
namespace {

void order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  check(cudaEventRecord(event, first), "record an event");
  check(cudaStreamWaitEvent(second, event, 0), "order two streams");
  check(cudaEventDestroy(event), "destroy an event");
}

cudaStream_t stream_at(uintptr_t handle) {
  return reinterpret_cast<cudaStream_t>(handle); // NOLINT(performance-no-int-to-ptr)
}

} // namespace

void wait_for(device where, uintptr_t stream) {
  use(where);
  order(stream_at(stream), nullptr);
}

void make_wait(device where, uintptr_t stream) {
  use(where);
  order(nullptr, stream_at(stream));
}

} // namespace starling::kernels::cuda
