#pragma once

#include <vector>

#include <starling/kernels/row_operations.hpp>

// The CPU back end's operations on many rows. As in backend.hpp, neither the instruction set nor
// the number of threads changes a bit of any result.

namespace starling::kernels::cpu {

void reduce_columns(const row_operands& given, const column_operation& work, float* out);
std::vector<double> squared_distances(const row_operands& given, const std::vector<row_pair>& pairs,
                                      precision wanted);

} // namespace starling::kernels::cpu
