#include <string>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/failure.hpp>
#include <starling/kernels/cuda/status.hpp>

namespace starling::kernels::cuda {
namespace {

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

/// CUDA gives one status for a missing driver and for an old one.
std::string driver_flaw() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0)
    return "this machine has no NVIDIA driver";
  return "the NVIDIA driver is for CUDA " + version_text(version) +
         ", too old for kernels built with CUDA " + version_text(CUDART_VERSION);
}

std::string compute_capability() {
  int gpu = 0;
  int major = 0;
  int minor = 0;
  cudaGetDevice(&gpu);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu);
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string cause_of(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorUnsupportedPtxVersion:
      return driver_flaw();
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return "there is no such GPU: CUDA sees " + std::to_string(device_count());
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return "this build has no kernel image for compute capability " + compute_capability();
    case cudaErrorMemoryAllocation:
      return out_of_memory;
    default:
      return cudaGetErrorString(status);
  }
}

} // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess)
    return;
  const std::string cause = cause_of(status);
  cudaGetLastError();
  throw failure(action, cause);
}

} // namespace starling::kernels::cuda
