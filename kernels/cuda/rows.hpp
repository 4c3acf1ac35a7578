#pragma once

#include <vector>

#include <starling/kernels/device.hpp>
#include <starling/kernels/row_operations.hpp>

// The CUDA back end's operations on many rows, under the terms of backend.hpp. Columns reduce to
// the same bits as on the CPU; distances are summed in another order.

namespace starling::kernels::cuda {

void reduce_columns(const row_operands& given, const column_operation& work, float* out,
                    device where);
std::vector<double> squared_distances(const row_operands& given, const std::vector<row_pair>& pairs,
                                      device where);

} // namespace starling::kernels::cuda
