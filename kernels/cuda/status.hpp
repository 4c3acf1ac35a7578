#pragma once

#include <cuda_runtime.h>

namespace starling::kernels::cuda {

/// Throws a `failure` unless `status` is success. The thread's last error is cleared first, so that
/// a later call is not blamed for it.
void check(cudaError_t status, const char* action);

} // namespace starling::kernels::cuda
