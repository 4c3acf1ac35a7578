#include <array>
#include <cstring>
#include <string>

#include <sys/mman.h>

#include <starling/test/gpu_mock/device_memory.hpp>
#include <starling/test/gpu_mock/fault.hpp>

namespace starling::test::gpu_mock {
namespace {

// Each block starts a slot of addresses and fills at most half of it. So a division finds the
// block, and an overflow does not reach the next block.
constexpr size_t slot_bytes = size_t{1} << 30U;
constexpr size_t slot_count = 4096;

struct slot {
  std::byte* contents = nullptr;
  size_t bytes = 0;
  int gpu = -1;
};

std::array<slot, slot_count> slots;
std::byte* first_slot = nullptr;
/// Slots are taken in turn, so that the address of a freed block stays invalid for long.
size_t last_taken = 0;

uintptr_t offset_of(uintptr_t address) {
  return address - reinterpret_cast<uintptr_t>(first_slot);
}

slot* slot_at(uintptr_t address) {
  const size_t index = offset_of(address) / slot_bytes;
  return first_slot != nullptr && index < slot_count ? &slots[index] : nullptr;
}

void reserve_addresses() {
  void* start = mmap(nullptr, slot_count * slot_bytes, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED)
    fault("there is no address space for device memory; lift `ulimit -v`");
  first_slot = static_cast<std::byte*>(start);
}

[[noreturn]] [[gnu::noinline]] void refuse_access(uintptr_t address, size_t bytes, int gpu) {
  const slot* found = slot_at(address);
  const std::string user = "GPU " + std::to_string(gpu);
  if (found == nullptr)
    fault(user + " accessed host memory");
  if (found->contents == nullptr)
    fault(user + " accessed memory that is not allocated");
  if (found->gpu != gpu)
    fault(user + " accessed the memory of GPU " + std::to_string(found->gpu));
  fault("out of bounds: " + std::to_string(bytes) + " bytes at offset " +
        std::to_string(offset_of(address) % slot_bytes) + " of a block of " +
        std::to_string(found->bytes));
}

} // namespace

void* allocate_on(int gpu, size_t bytes) {
  if (first_slot == nullptr)
    reserve_addresses();
  if (bytes > slot_bytes / 2)
    return nullptr;
  for (size_t tried = 0; tried < slot_count; ++tried) {
    last_taken = (last_taken + 1) % slot_count;
    if (slot& next = slots[last_taken]; next.contents == nullptr) {
      next = {.contents = new std::byte[bytes], .bytes = bytes, .gpu = gpu};
      std::memset(next.contents, 0xFF, bytes);
      return first_slot + last_taken * slot_bytes;
    }
  }
  return nullptr;
}

void free_on_gpu(void* block) {
  const auto address = reinterpret_cast<uintptr_t>(block);
  slot* found = slot_at(address);
  if (found == nullptr || found->contents == nullptr || offset_of(address) % slot_bytes != 0)
    fault("cudaFree was given what is not a block");
  delete[] found->contents;
  *found = {};
}

size_t bytes_allocated_on(int gpu) {
  size_t total = 0;
  for (const slot& next : slots)
    total += next.gpu == gpu ? next.bytes : 0;
  return total;
}

int gpu_holding(const void* address) {
  const slot* found = slot_at(reinterpret_cast<uintptr_t>(address));
  if (found != nullptr && found->contents == nullptr)
    fault("a call was given device memory that is not allocated");
  return found != nullptr ? found->gpu : -1;
}

std::byte* contents_at(uintptr_t address, size_t bytes, int gpu) {
  const slot* found = slot_at(address);
  const size_t offset = offset_of(address) % slot_bytes;
  if (found == nullptr || found->gpu != gpu || offset + bytes > found->bytes)
    refuse_access(address, bytes, gpu);
  return found->contents + offset;
}

} // namespace starling::test::gpu_mock
