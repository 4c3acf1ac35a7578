#include <dlfcn.h>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/runtime/training/models/devices.hpp>

namespace starling {
namespace {

/// Why LibTorch cannot use a GPU, or nothing if its CUDA half is loaded. That half is not linked:
/// it takes a second to load, and the same binary must run where there is no GPU.
const std::string& cuda_obstacle() {
  static const std::string obstacle = []() -> std::string {
    if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr)
      return "this machine has no NVIDIA driver";
    if (dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL) == nullptr)
      return fmt::format("this PyTorch has no CUDA support ({})",
                         dlerror()); // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
    return "";
  }();
  return obstacle;
}

int gpus_of_libtorch() {
  return cuda_obstacle().empty() ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() : 0;
}

} // namespace

placement place(const config::device_request& request) {
  using enum config::device_request::kind;
  if (request.wanted == cpu)
    return {};
  const device gpu{.gpu = request.wanted == cuda ? request.gpu
                                                 : request.gpu % std::max(1, gpus_of_libtorch())};
  const placement found{.modules = gpu.gpu < gpus_of_libtorch() ? gpu : device{},
                        .kernels = gpu.gpu < kernels::cuda::device_count() ? gpu : device{}};
  if (request.wanted == cuda && !found.modules.is_cuda())
    throw std::runtime_error(fmt::format(
        R"({}; use device = "cpu" or "auto")",
        cuda_obstacle().empty() ? fmt::format("PyTorch sees {} GPUs here", gpus_of_libtorch())
                                : cuda_obstacle()));
  if (request.wanted == cuda && !found.kernels.is_cuda())
    throw std::runtime_error(
        "Starling's kernels cannot use this GPU; build with an nvcc that the driver supports, or "
        R"(use device = "auto", which keeps the optimizer on the CPU)");
  return found;
}

void load_cuda_support() {
  cuda_obstacle();
}

void configure_libtorch(int threads) {
  at::globalContext().setDeterministicCuDNN(true);
  at::set_num_threads(threads);
}

int libtorch_threads() {
  return at::get_num_threads();
}

void adopt_trainer_threads() {
  at::init_num_threads();
}

} // namespace starling
