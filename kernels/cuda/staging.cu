#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include <starling/kernels/cuda/event.hpp>
#include <starling/kernels/cuda/staging.hpp>
#include <starling/kernels/memory_pool.hpp>

namespace starling::kernels::cuda {
namespace {

/// The pinned buffers of one GPU's uploads. The host fills one while the GPU reads the others, and
/// waits only when it moves on to a buffer that the GPU has not read yet.
class upload_ring {
public:
  void send(const gpu_scope& gpu, char* to, const char* from, size_t bytes) {
    const std::scoped_lock lock(mutex_);
    if (!memory_)
      memory_ = borrow_pinned_memory(buffer_count * buffer_bytes, gpu.where());
    for (size_t sent = 0; sent < bytes;) {
      if (filled_ == buffer_bytes)
        move_on(gpu);
      const size_t piece = std::min(bytes - sent, buffer_bytes - filled_);
      char* staged = static_cast<char*>(memory_.get()) + current_ * buffer_bytes + filled_;
      std::memcpy(staged, from + sent, piece);
      check(cudaMemcpyAsync(to + sent, staged, piece, cudaMemcpyHostToDevice, gpu.stream()),
            "copy to the GPU");
      filled_ += (piece + alignment - 1) / alignment * alignment;
      sent += piece;
    }
  }

private:
  static constexpr size_t buffer_count = 4;
  static constexpr size_t buffer_bytes = size_t{4} << 20U;
  static constexpr size_t alignment = 256;

  void move_on(const gpu_scope& gpu) {
    last_reads_[current_].emplace(gpu.stream());
    const size_t next = (current_ + 1) % buffer_count;
    if (const auto& last_read = last_reads_[next])
      last_read->block_host();
    current_ = next;
    filled_ = 0;
  }

  std::mutex mutex_;
  std::shared_ptr<void> memory_;
  std::array<std::optional<event>, buffer_count> last_reads_;
  size_t current_ = 0;
  size_t filled_ = 0;
};

upload_ring& ring_of(device where) {
  static std::mutex mutex;
  static auto* const rings = new std::map<int, upload_ring>; // CUDA may be gone at exit.
  const std::scoped_lock lock(mutex);
  return (*rings)[where.gpu];
}

} // namespace

size_t size_class(size_t length) {
  constexpr size_t step_max = size_t{1} << 24U;
  size_t step = 1024;
  while (step < length && step < step_max)
    step *= 2;
  return std::max<size_t>((length + step - 1) / step, 1) * step;
}

void upload(const gpu_scope& gpu, void* to, const void* from, size_t bytes) {
  ring_of(gpu.where()).send(gpu, static_cast<char*>(to), static_cast<const char*>(from), bytes);
}

void start_download(const gpu_scope& gpu, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, gpu.stream()),
        "copy from the GPU");
}

void readback::add(void* to, const void* from, size_t bytes) {
  if (bytes == 0)
    return;
  items_.push_back({to, borrow_pinned_memory(size_class(bytes), gpu_->where()), bytes});
  start_download(*gpu_, items_.back().pinned.get(), from, bytes);
}

void readback::wait() {
  gpu_->wait();
  for (const auto& [to, pinned, bytes] : items_)
    std::memcpy(to, pinned.get(), bytes);
  items_.clear();
}

} // namespace starling::kernels::cuda
