#include <algorithm>

#include <starling/test/gpu_mock/runtime_state.hpp>

namespace starling::test::gpu_mock {

runtime_state& the_runtime() {
  static auto* const only = new runtime_state; // CUDA is called during exit too.
  return *only;
}

host_thread_state& this_host_thread() {
  thread_local host_thread_state own;
  return own;
}

int current_gpu() {
  int& context = this_host_thread().context;
  context = std::max(context, 0);
  the_machine().gpus[context].has_context = true;
  return context;
}

CUstream_st& stream_behind(cudaStream_t handle) {
  if (handle != nullptr)
    return *handle;
  ++the_machine().counts.default_stream_calls;
  cudaStream_t& own = the_runtime().default_streams[current_gpu()];
  if (own == nullptr)
    own = &the_runtime().streams.emplace_back(CUstream_st{.gpu = current_gpu()});
  return *own;
}

void wait_for_device(int gpu) {
  ++the_machine().counts.blocking_calls;
  ++the_machine().counts.device_wide_waits;
  for (auto& stream : the_runtime().streams)
    if (stream.gpu == gpu)
      stream.queue.end().reach();
}

bool breaks_a_capture() {
  if (this_host_thread().capture_mode == cudaStreamCaptureModeRelaxed)
    return false;
  bool is_broken = false;
  for (auto& stream : the_runtime().streams) {
    if (stream.capture != cudaStreamCaptureStatusNone) {
      stream.capture = cudaStreamCaptureStatusInvalidated;
      is_broken = true;
    }
  }
  return is_broken;
}

} // namespace starling::test::gpu_mock
