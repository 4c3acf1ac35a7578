// CUDA's functions for streams, events and graph capture.

#include <utility>

#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/runtime_state.hpp>

namespace starling::test::gpu_mock {
namespace {

cudaError_t block_until(work_queue::mark done) {
  if (breaks_a_capture())
    return cudaErrorStreamCaptureUnsupported;
  ++the_machine().counts.blocking_calls;
  done.reach();
  return cudaSuccess;
}

} // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return api_call([&] {
    *leastPriority = 0;
    *greatestPriority = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return api_call([&] {
    if (flags != cudaStreamNonBlocking)
      fault("streams that wait for the default stream are not mocked");
    *pStream = &the_runtime().streams.emplace_back(CUstream_st{.gpu = current_gpu()});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api_call([&] { return block_until(stream_behind(stream).queue.end()); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return api_call([&] {
    stream_behind(stream).queue.wait_for(event->recorded);
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return api_call([&] {
    *event = new CUevent_st{.gpu = current_gpu()};
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return api_call([&] {
    delete event;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return api_call([&] {
    auto& target = stream_behind(stream);
    if (target.gpu != event->gpu)
      return cudaErrorInvalidResourceHandle;
    event->recorded = target.queue.end();
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api_call([&] { return block_until(event->recorded); });
}

// A capture records no graph here. It only notes whether a forbidden call has made it invalid.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return api_call([&] {
    if (mode != cudaStreamCaptureModeGlobal)
      fault("only the global mode of capture is mocked");
    stream_behind(stream).capture = cudaStreamCaptureStatusActive;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return api_call([&] {
    *pCaptureStatus = stream_behind(stream).capture;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return api_call([&] {
    *pGraph = nullptr;
    const auto last = std::exchange(stream_behind(stream).capture, cudaStreamCaptureStatusNone);
    return last == cudaStreamCaptureStatusActive ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return api_call([&] {
    std::swap(*mode, this_host_thread().capture_mode);
    return cudaSuccess;
  });
}

} // extern "C"

} // namespace starling::test::gpu_mock
