#include <map>
#include <mutex>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/gpu_scope.hpp>
#include <starling/kernels/cuda/status.hpp>

namespace starling::kernels::cuda {
namespace {

/// Through the runtime, since a program that links the driver does not start without it.
template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault), "start");
#else
  check(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault), "start");
#endif
  check(found != nullptr ? cudaSuccess : cudaErrorInsufficientDriver, "start");
  return reinterpret_cast<Function*>(found);
}

struct context_functions {
  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const context_functions& contexts() {
  static const context_functions found;
  return found;
}

class stream_table {
public:
  /// That GPU is the current one.
  cudaStream_t of(device where) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = streams_.find(where.gpu); found != streams_.end())
      return found->second;
    // Other machines wait for these short kernels, so they go ahead of the backward pass.
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "create a stream");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "create a stream");
    return streams_[where.gpu] = stream;
  }

  std::map<int, cudaStream_t> all() {
    const std::scoped_lock lock(mutex_);
    return streams_;
  }

private:
  std::mutex mutex_;
  std::map<int, cudaStream_t> streams_;
};

stream_table& own_streams() {
  static auto* const only = new stream_table; // Never destroyed, as the pool is not.
  return *only;
}

} // namespace

gpu_scope::selection::selection(device where) : restore_(contexts().set) {
  contexts().get(&previous_);
  check(cudaSetDevice(where.gpu), "select the GPU");
}

gpu_scope::selection::~selection() {
  restore_(previous_);
}

gpu_scope::relaxed_capture::relaxed_capture() {
  check(cudaThreadExchangeStreamCaptureMode(&other_mode_), "set the capture mode");
}

gpu_scope::relaxed_capture::~relaxed_capture() {
  cudaThreadExchangeStreamCaptureMode(&other_mode_);
}

gpu_scope::gpu_scope(device where)
    : where_(where), selection_(where), stream_(own_streams().of(where)) {}

void gpu_scope::wait() const {
  check(cudaStreamSynchronize(stream_), "run a kernel");
}

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess)
    return count;
  cudaGetLastError();
  return 0;
}

void drain() {
  for (const auto& [gpu, stream] : own_streams().all())
    gpu_scope(device{gpu}).wait();
}

} // namespace starling::kernels::cuda
