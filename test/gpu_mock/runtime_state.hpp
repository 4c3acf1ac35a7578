#pragma once

#include <list>
#include <map>
#include <mutex>

#include <cuda_runtime_api.h>

#include <starling/test/gpu_mock/machine.hpp>
#include <starling/test/gpu_mock/work_queue.hpp>

// What the files that define CUDA's functions share.

/// CUDA's headers declare this and the next, and leave them to the runtime to define.
struct CUstream_st {
  int gpu = 0;
  starling::test::gpu_mock::work_queue queue;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
};

struct CUevent_st {
  int gpu = 0;
  starling::test::gpu_mock::work_queue::mark recorded;
};

namespace starling::test::gpu_mock {

struct runtime_state {
  std::mutex mutex;
  std::list<CUstream_st> streams;
  std::map<int, cudaStream_t> default_streams;
  std::map<const std::byte*, size_t> pinned_blocks;
};

struct host_thread_state {
  int context = -1; ///< The GPU whose context is current, if any is.
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
};

runtime_state& the_runtime();
host_thread_state& this_host_thread();

/// The thread's GPU. A thread without a context gets that of GPU 0.
int current_gpu();

/// The stream behind a handle, of which null is the default stream of the thread's GPU.
CUstream_st& stream_behind(cudaStream_t handle);

/// Runs the work of all streams on a GPU.
void wait_for_device(int gpu);

/// For the calls that CUDA forbids during a graph capture, unless their thread is in relaxed mode.
/// Returns whether there is such a capture, which is then invalid.
bool breaks_a_capture();

/// Runs the body of a CUDA function, one at a time, and keeps its error for cudaGetLastError.
template <class Body>
cudaError_t api_call(const Body& body) {
  const std::scoped_lock lock(the_runtime().mutex);
  cudaError_t status = cudaErrorNoDevice;
  if (the_machine().driver_version / 1000 < CUDART_VERSION / 1000)
    status = cudaErrorInsufficientDriver;
  else if (!the_machine().gpus.empty())
    status = body();
  if (status != cudaSuccess)
    this_host_thread().last_error = status;
  return status;
}

} // namespace starling::test::gpu_mock
