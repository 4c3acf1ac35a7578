#include <dlfcn.h>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>

#include <starling/runtime/training/models/devices.hpp>

namespace starling {
namespace {

/// Why LibTorch cannot use a GPU, or nothing if its CUDA half is loaded. That half is not linked:
/// it takes a second to load, and the same binary must run where there is no GPU.
const std::string& cuda_obstacle() {
  static const std::string obstacle = []() -> std::string {
    if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr)
      return "this machine has no NVIDIA driver";
    Dl_info cpu_half{};
    dladdr(reinterpret_cast<void*>(&at::get_num_threads), &cpu_half);
    const auto file =
        std::filesystem::path(cpu_half.dli_fname).replace_filename("libtorch_cuda.so");
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr)
      return fmt::format("this PyTorch has no CUDA support ({})",
                         dlerror()); // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
    return "";
  }();
  return obstacle;
}

int count_gpus() {
  return cuda_obstacle().empty() ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() : 0;
}

// PyTorch counts a GPU even if it has no kernels for it.
std::string try_libtorch_on(device where) {
  if (!cuda_obstacle().empty())
    return cuda_obstacle();
  if (where.gpu >= count_gpus())
    return fmt::format("it sees {} GPUs here", count_gpus());
  try {
    const at::Device gpu(at::kCUDA, static_cast<at::DeviceIndex>(where.gpu));
    return at::ones({2}, gpu).sum().item<float>() == 2 ? "" : "it gives wrong results there";
  } catch (const c10::Error& failure) {
    return failure.msg().substr(0, failure.msg().find('\n'));
  }
}

} // namespace

visible_gpus gpus_of_libtorch() {
  return {.count = count_gpus(), .obstacle = try_libtorch_on};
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
