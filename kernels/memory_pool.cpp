#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include <sys/mman.h>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/memory_pool.hpp>

namespace starling::kernels {
namespace {

constexpr size_t cache_line_bytes = 64;
constexpr size_t huge_page_bytes = size_t{2} << 20U;

struct block_kind {
  size_t bytes;
  device where;

  bool operator<(const block_kind& other) const {
    return std::pair(bytes, where.gpu) < std::pair(other.bytes, other.where.gpu);
  }
};

void* allocate(block_kind kind) {
  if (kind.where.is_cuda())
    return cuda::allocate(kind.bytes, kind.where);
  const bool huge = kind.bytes >= 4 * huge_page_bytes;
  void* block = nullptr;
  if (posix_memalign(&block, huge ? huge_page_bytes : cache_line_bytes, kind.bytes) != 0)
    throw std::runtime_error("out of memory for a tensor of " + std::to_string(kind.bytes) +
                             " bytes; use a smaller model, or fewer actors on this node");
  if (huge)
    madvise(block, kind.bytes, MADV_HUGEPAGE); // Only advice: small pages work too.
  return block;
}

void release(void* block, device where) {
  if (where.is_cuda())
    cuda::release(block);
  else
    std::free(block);
}

class pool {
public:
  void* take(block_kind kind) {
    const std::scoped_lock lock(mutex_);
    void* block = nullptr;
    if (auto idle = idle_.find(kind); idle != idle_.end() && !idle->second.empty()) {
      block = idle->second.back();
      idle->second.pop_back();
      idle_bytes_ -= kind.bytes;
    } else {
      // More idle memory than was ever in use at once is in sizes that nobody asks for again.
      if (idle_bytes_ > peak_lent_bytes_)
        release_idle();
      block = allocate(kind);
    }
    lent_bytes_ += kind.bytes;
    peak_lent_bytes_ = std::max(peak_lent_bytes_, lent_bytes_);
    recent_peak_bytes_ = std::max(recent_peak_bytes_, lent_bytes_);
    return block;
  }

  void give_back(void* block, block_kind kind) {
    const std::scoped_lock lock(mutex_);
    lent_bytes_ -= kind.bytes;
    if constexpr (reuses_memory) {
      idle_[kind].push_back(block);
      idle_bytes_ += kind.bytes;
    } else {
      release(block, kind.where);
    }
  }

  /// The bytes on loan now, from which the recent peak starts again.
  size_t restart_recent_peak() {
    const std::scoped_lock lock(mutex_);
    return recent_peak_bytes_ = lent_bytes_;
  }

  size_t recent_peak() {
    const std::scoped_lock lock(mutex_);
    return recent_peak_bytes_;
  }

private:
  void release_idle() {
    for (const auto& [kind, blocks] : idle_)
      for (void* block : blocks)
        release(block, kind.where);
    idle_.clear();
    idle_bytes_ = 0;
  }

  std::mutex mutex_;
  std::map<block_kind, std::vector<void*>> idle_;
  size_t idle_bytes_ = 0;
  size_t lent_bytes_ = 0;
  size_t peak_lent_bytes_ = 0;
  size_t recent_peak_bytes_ = 0;
};

pool& shared_pool() {
  // Never destroyed: a tensor may outlive any static object, and the CUDA runtime too.
  static auto* const only = new pool;
  return *only;
}

} // namespace

std::shared_ptr<void> borrow_memory(size_t bytes, device where) {
  const block_kind kind{.bytes = bytes, .where = where};
  return {shared_pool().take(kind), [kind](void* block) { shared_pool().give_back(block, kind); }};
}

size_t bytes_borrowed_by(const std::function<void()>& work) {
  const size_t before = shared_pool().restart_recent_peak();
  work();
  return shared_pool().recent_peak() - before;
}

} // namespace starling::kernels
