#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/event.hpp>
#include <starling/kernels/cuda/failure.hpp>
#include <starling/kernels/cuda/gpu_scope.hpp>

namespace starling::kernels::cuda {
namespace {

/// An event from a capturing stream would draw Starling's stream into the graph.
cudaStream_t application_stream(uintptr_t handle) {
  auto* const stream = reinterpret_cast<cudaStream_t>(handle); // NOLINT(performance-no-int-to-ptr)
  constexpr auto action = "order Starling's work with the application's";
  auto capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), action);
  if (capture != cudaStreamCaptureStatusNone)
    throw failure(action, "its stream is capturing a graph", "call Starling outside the capture");
  return stream;
}

} // namespace

void wait_for(device where, uintptr_t stream) {
  const gpu_scope gpu(where);
  event(application_stream(stream)).hold_up(gpu.stream());
}

void make_wait(device where, uintptr_t stream) {
  const gpu_scope gpu(where);
  event(gpu.stream()).hold_up(application_stream(stream));
}

} // namespace starling::kernels::cuda
