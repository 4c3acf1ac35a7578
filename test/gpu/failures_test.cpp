#include <cuda_runtime_api.h>

#include <starling/kernels/cuda/failure.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/test/gpu_mock/device_memory.hpp>
#include <starling/test/gpu_mock/machine.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::failures_tests {
namespace {

using namespace kernels;
using gpu_mock::the_machine;

size_t add_spare_gpus() noexcept {
  auto& gpus = the_machine().gpus;
  const size_t first = gpus.size();
  gpus.resize(first + 16);
  return first;
}

/// They are added before any test runs, since CUB counts the GPUs only once.
size_t next_spare_gpu = add_spare_gpus();

/// A GPU of which neither the pool nor `obstacle` remembers anything.
device new_gpu(gpu_mock::gpu_state state = {}) {
  the_machine().gpus.at(next_spare_gpu) = state;
  return {.gpu = static_cast<int>(next_spare_gpu++)};
}

std::string obstacle_with_driver(int version) {
  const int usual = std::exchange(the_machine().driver_version, version);
  const auto found = cuda::obstacle(new_gpu());
  the_machine().driver_version = usual;
  return found;
}

} // namespace

TEST_CASE("a sound GPU passes its trial, and is tried only once") {
  const device gpu = new_gpu();
  const auto ask = [&] { CHECK(cuda::obstacle(gpu).empty()); };
  CHECK(gpu_mock::calls_of(ask).downloads > 0);
  CHECK(gpu_mock::calls_of(ask).downloads == 0);
}

TEST_CASE("a GPU that cannot run the kernels says why, and leaves no error behind") {
  CHECK(cuda::obstacle(new_gpu({.has_kernel_image = false})) ==
        "this build has no kernel image for compute capability 7.0");
  CHECK(cuda::obstacle(new_gpu({.memory_bytes = 0})) == "the GPU is out of memory");
  CHECK(cuda::obstacle(new_gpu({.skips_kernels = true})) ==
        "the GPU gave wrong results in a trial");
  require_mention(cuda::obstacle({.gpu = 99}), "no such GPU");
  CHECK(obstacle_with_driver(0) == "this machine has no NVIDIA driver");
  require_mention(obstacle_with_driver(12'040), "driver is for CUDA 12.4, too old");
  CHECK(cudaPeekAtLastError() == cudaSuccess);
  CHECK(cuda::obstacle(new_gpu()).empty());
}

TEST_CASE("when a GPU's memory runs out, the pool frees its idle blocks and tries again") {
  const device gpu = new_gpu({.memory_bytes = 1000 * sizeof(float)});
  const auto kept = tensor_of(floats(100, 7)).to(gpu);
  tensor::zeros(600, gpu);
  const auto larger = tensor::zeros(900, gpu);
  CHECK(values_of(larger) == floats(900, 0));
  CHECK(values_of(kept) == floats(100, 7));

  const auto message = message_of<cuda::failure>([&] { tensor::zeros(1, gpu); });
  require_mention(message, "allocate 4 bytes on " + to_string(gpu));
  require_mention(message, "Starling holds 4000: the GPU is out of memory; use a smaller batch");
  CHECK(cudaPeekAtLastError() == cudaSuccess);
}

TEST_CASE("a GPU's pool does not hoard sizes that are never asked for again") {
  const device gpu = new_gpu();
  for (size_t size = 1000; size < 1100; ++size)
    tensor::zeros(size, gpu);
  CHECK(gpu_mock::bytes_allocated_on(gpu.gpu) < 6 * 1100 * sizeof(float));
}

TEST_CASE("copies work where no memory can be pinned") {
  the_machine().can_pin_memory = false;
  const auto calls = gpu_mock::calls_of([] {
    const auto doubled = scaled(2, tensor_of({3, 4}).to(new_gpu()));
    CHECK(values_of(doubled) == floats{6, 8});
    CHECK(norm(doubled) == 10);
  });
  the_machine().can_pin_memory = true;
  CHECK(calls.pageable_copies == 3);
}

} // namespace starling::test::failures_tests
