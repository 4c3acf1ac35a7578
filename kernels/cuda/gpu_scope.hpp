#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <starling/kernels/device.hpp>

namespace starling::kernels::cuda {

/// Every entry point holds one while it calls CUDA. It selects the GPU, since an actor changes
/// threads, and afterwards leaves the thread as it was, since that may be the application's.
class gpu_scope {
public:
  explicit gpu_scope(device where);

  device where() const { return where_; }
  /// Starling's stream on this GPU.
  cudaStream_t stream() const { return stream_; }

  /// Blocks until the work queued so far is done.
  void wait() const;

private:
  /// It restores the context, and not the device: selecting device 0 in a thread that had no
  /// context would create one there, which takes hundreds of megabytes of another rank's GPU.
  class selection {
  public:
    explicit selection(device where);
    selection(const selection&) = delete;
    selection& operator=(const selection&) = delete;
    ~selection();

  private:
    CUcontext previous_ = nullptr;
    decltype(&cuCtxSetCurrent) restore_;
  };

  /// By default, a thread that allocates or waits invalidates any other thread's graph capture.
  class relaxed_capture {
  public:
    relaxed_capture();
    relaxed_capture(const relaxed_capture&) = delete;
    relaxed_capture& operator=(const relaxed_capture&) = delete;
    ~relaxed_capture();

  private:
    cudaStreamCaptureMode other_mode_ = cudaStreamCaptureModeRelaxed;
  };

  device where_;
  selection selection_;
  relaxed_capture relaxed_;
  cudaStream_t stream_;
};

} // namespace starling::kernels::cuda
