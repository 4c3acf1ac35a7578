// CUDA's functions for devices, contexts and errors.

#include <string_view>
#include <utility>

#include <cuda.h>

#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/runtime_state.hpp>

namespace starling::test::gpu_mock {
namespace {

bool is_a_gpu(int gpu) {
  return gpu >= 0 && std::cmp_less(gpu, the_machine().gpus.size());
}

// A context's handle is its GPU's number plus one, so that null is no context.

CUresult get_context(uintptr_t* handle) {
  *handle = this_host_thread().context + 1;
  return CUDA_SUCCESS;
}

CUresult set_context(uintptr_t handle) {
  this_host_thread().context = static_cast<int>(handle) - 1;
  return CUDA_SUCCESS;
}

} // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = the_machine().driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  return api_call([&, name = std::string_view(symbol)] {
    if (name == "cuCtxGetCurrent")
      *funcPtr = reinterpret_cast<void*>(get_context);
    else if (name == "cuCtxSetCurrent")
      *funcPtr = reinterpret_cast<void*>(set_context);
    else
      fault(std::string(name) + " is not mocked");
    return cudaSuccess;
  });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return api_call([&] {
    *count = static_cast<int>(the_machine().gpus.size());
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return api_call([&] {
    *device = std::max(this_host_thread().context, 0);
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return api_call([&] {
    if (!is_a_gpu(device))
      return cudaErrorInvalidDevice;
    this_host_thread().context = device;
    the_machine().gpus[device].has_context = true;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return api_call([&] {
    if (!is_a_gpu(device))
      return cudaErrorInvalidDevice;
    if (attr == cudaDevAttrComputeCapabilityMajor)
      *value = 7;
    else if (attr == cudaDevAttrComputeCapabilityMinor)
      *value = the_machine().gpus[device].has_kernel_image ? 5 : 0;
    else if (attr == cudaDevAttrMaxGridDimX)
      *value = std::numeric_limits<int>::max();
    else
      fault("the device attribute " + std::to_string(attr) + " is not mocked");
    return cudaSuccess;
  });
}

cudaError_t cudaPeekAtLastError() {
  return this_host_thread().last_error;
}

cudaError_t cudaGetLastError() {
  return std::exchange(this_host_thread().last_error, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t error) {
  thread_local std::string text;
  text = "error " + std::to_string(error) + " of the mock GPU";
  return text.c_str();
}

} // extern "C"

} // namespace starling::test::gpu_mock
