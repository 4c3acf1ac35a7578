// The functions through which the code that nvcc generates registers and launches its kernels. They
// are no public interface, and change between versions of CUDA.

#include <algorithm>
#include <cstring>
#include <string_view>

#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/kernel.hpp>
#include <starling/test/gpu_mock/runtime_state.hpp>

namespace starling::test::gpu_mock {
namespace {

struct launch_configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

/// What stood between <<< and >>>.
launch_configuration& next_launch() {
  thread_local launch_configuration own;
  return own;
}

/// By the host's function that stands for each. It is filled before main().
std::map<const void*, kernel>& registered_kernels() {
  static auto* const all = new std::map<const void*, kernel>;
  return *all;
}

bool is_within_limits(dim3 grid, dim3 threads) {
  return grid.x >= 1 && grid.x < 1U << 31U && grid.y >= 1 && grid.y < 1U << 16U && threads.x >= 1 &&
         threads.x <= 1024;
}

/// A copy, since the caller's arguments are gone by the time that the kernel runs.
std::vector<std::byte> packed_arguments(const kernel& code, void** arguments) {
  std::vector<std::byte> packed(code.parameter_bytes);
  for (const auto [offset, bytes] : code.parameters)
    std::memcpy(&packed[offset], *arguments++, bytes);
  return packed;
}

} // namespace

extern "C" {

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* /*func*/) {
  return api_call([&] {
    *attr = {};
    attr->ptxVersion = attr->binaryVersion = 75;
    return the_machine().gpus[current_gpu()].has_kernel_image ? cudaSuccess
                                                              : cudaErrorNoKernelImageForDevice;
  });
}

// NOLINTBEGIN(bugprone-reserved-identifier, misc-use-internal-linkage)

void** __cudaRegisterFatBinary(void*) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, uint3*, uint3*,
                            dim3*, dim3*, int*) {
  const auto all = translated_kernels();
  const auto found = std::ranges::find(all, std::string_view(name), &kernel::name);
  if (found == all.end())
    fault(std::string("the translated PTX has no kernel ") + name);
  registered_kernels().emplace(stub, *found);
}

cudaError_t __cudaGetKernel(cudaKernel_t* handle, const void* stub) {
  *handle = reinterpret_cast<cudaKernel_t>(&registered_kernels().at(stub));
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 threads, size_t shared, cudaStream_t stream) {
  next_launch() = {.grid = grid, .block = threads, .shared_bytes = shared, .stream = stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* threads, size_t* shared, void* stream) {
  *grid = next_launch().grid;
  *threads = next_launch().block;
  *shared = next_launch().shared_bytes;
  *static_cast<cudaStream_t*>(stream) = next_launch().stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t handle, dim3 grid, dim3 threads, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return api_call([&] {
    if (grid.z != 1 || threads.y != 1 || threads.z != 1 || shared != 0)
      fault("grids of three dimensions, blocks of two and dynamic shared memory are not mocked");
    const int gpu = current_gpu();
    auto& target = stream_behind(stream);
    if (target.gpu != gpu)
      return cudaErrorInvalidResourceHandle;
    if (!the_machine().gpus[gpu].has_kernel_image)
      return cudaErrorNoKernelImageForDevice;
    if (!is_within_limits(grid, threads))
      return cudaErrorInvalidConfiguration;
    const auto* code = reinterpret_cast<const kernel*>(handle);
    if (!the_machine().gpus[gpu].skips_kernels)
      target.queue.push([=, packed = packed_arguments(*code, arguments)]() mutable {
        run_grid(*code, gpu, {.x = grid.x, .y = grid.y}, threads.x, packed);
      });
    return cudaSuccess;
  });
}

// NOLINTEND(bugprone-reserved-identifier, misc-use-internal-linkage)

} // extern "C"

} // namespace starling::test::gpu_mock
