// Stands in for the .cu files in a build without nvcc.

#include <stdexcept>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/rows.hpp>

namespace starling::kernels::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error("this build has no CUDA kernels; install nvcc and build again");
}

} // namespace

int device_count() {
  return 0;
}

void* allocate(size_t, device) {
  refuse();
}

void release(void*) {
  refuse();
}

void copy(void*, device, const void*, device, size_t) {
  refuse();
}

bool run(const operation&, size_t, size_t, device) {
  refuse();
}

double squared_norm(const float*, size_t, device) {
  refuse();
}

void reduce_columns(const row_operands&, const column_operation&, float*, device) {
  refuse();
}

std::vector<double> squared_distances(const row_operands&, const std::vector<row_pair>&, device) {
  refuse();
}

} // namespace starling::kernels::cuda
