#pragma once

#include <cuda_runtime.h>

#include <starling/kernels/cuda/status.hpp>

namespace starling::kernels::cuda {

/// The end of the work that is on a stream when this is made. That stream's GPU is the current one.
class event {
public:
  explicit event(cudaStream_t stream) : event() {
    check(cudaEventRecord(handle_, stream), "record an event");
  }

  event(const event&) = delete;
  event& operator=(const event&) = delete;
  /// A stream that is to wait for it still does.
  ~event() { cudaEventDestroy(handle_); }

  void hold_up(cudaStream_t stream) const {
    check(cudaStreamWaitEvent(stream, handle_, 0), "order two streams");
  }

  void block_host() const { check(cudaEventSynchronize(handle_), "run a kernel"); }

private:
  event() { check(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming), "create an event"); }

  cudaEvent_t handle_ = nullptr;
};

} // namespace starling::kernels::cuda
