#pragma once

#include <memory>
#include <vector>

#include <starling/kernels/cuda/gpu_scope.hpp>

// Copies between the host and a GPU. They go through pinned memory, since CUDA makes the host wait
// for a copy of any other.

namespace starling::kernels::cuda {

/// For a buffer whose length varies from step to step: the pool lends a block again only at its
/// size, so this rounds up to one of few.
size_t size_class(size_t length);

/// Queues a copy of host memory, which may change as soon as this returns.
void upload(const gpu_scope& gpu, void* to, const void* from, size_t bytes);

/// Queues a copy into pinned memory.
void start_download(const gpu_scope& gpu, void* to, const void* from, size_t bytes);

/// Brings several results into any host memory, with one wait for all of them.
class readback {
public:
  explicit readback(const gpu_scope& gpu) : gpu_(&gpu) {}

  /// `to` gets what is at `from` after the work queued so far, but not until `wait`.
  void add(void* to, const void* from, size_t bytes);
  void wait();

private:
  struct item {
    void* to;
    std::shared_ptr<void> pinned;
    size_t bytes;
  };

  const gpu_scope* gpu_;
  std::vector<item> items_;
};

} // namespace starling::kernels::cuda
