#include <limits>
#include <string>

#include <starling/test/gpu_mock/device_memory.hpp>
#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/instructions.hpp>

namespace starling::test::gpu_mock {

std::byte* global_bytes(const thread& self, uint64_t address, size_t bytes) {
  if ((address & (bytes - 1)) != 0)
    fault("a misaligned access to global memory");
  return contents_at(address, bytes, self.home->gpu);
}

void refuse_offset(const char* space) {
  fault(std::string("an access to ") + space + " is out of bounds or misaligned");
}

uint32_t reversed(uint32_t bits) {
  uint32_t result = 0;
  for (int place = 0; place < 32; ++place, bits >>= 1U)
    result = result << 1U | (bits & 1U);
  return result;
}

int64_t nearest_integer(double value) {
  if (std::abs(value) < 0x1p63)
    return std::llrint(value);
  return value > 0 ? std::numeric_limits<int64_t>::max() : std::numeric_limits<int64_t>::min();
}

shuffle_result shuffled(const thread& self, shuffle mode, uint32_t distance, uint32_t clamp) {
  // `clamp` holds a mask that splits the warp into segments, and the last lane to read in each.
  const uint32_t lane = self.lane();
  const uint32_t segments = (clamp >> 8U) % warp_size;
  const int64_t limit = (lane & segments) | (clamp % warp_size & ~segments);
  const uint32_t gap = distance % warp_size;
  int64_t source = lane ^ gap;
  if (mode == shuffle::idx)
    source = (lane & segments) | (gap & ~segments);
  else if (mode != shuffle::bfly)
    source = mode == shuffle::up ? int64_t{lane} - gap : int64_t{lane} + gap;
  const bool is_in_range = mode == shuffle::up ? source >= limit : source <= limit;
  return {.value = self.home->offers[is_in_range ? source : lane], .is_in_range = is_in_range};
}

uint32_t vote_ballot(const thread& self) {
  uint32_t votes = 0;
  for (uint32_t lane = 0; lane < warp_size; ++lane)
    votes |= self.home->offers[lane] != 0 ? 1U << lane : 0;
  return votes & self.mask;
}

bool vote_any(const thread& self) {
  return vote_ballot(self) != 0;
}

bool vote_all(const thread& self) {
  return vote_ballot(self) == self.mask;
}

} // namespace starling::test::gpu_mock
