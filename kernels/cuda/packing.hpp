#pragma once

#include <starling/kernels/device.hpp>
#include <starling/kernels/number_formats.hpp>

// The CUDA back end's packing, under the terms of backend.hpp, to and from bytes in host memory.
// All is as in cpu/packing.hpp, but that the scales of signs are summed in another order.

namespace starling::kernels::cuda {

bool pack(const number_format& format, const float* values, size_t size, uint8_t* out,
          device where);
bool unpack(const number_format& format, const uint8_t* bytes, float* out, size_t size,
            device where);

} // namespace starling::kernels::cuda
