// Stands in for the .cu files in a build without nvcc.

#include <stdexcept>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/packing.hpp>
#include <starling/kernels/cuda/rows.hpp>
#include <starling/kernels/cuda/sketch.hpp>
#include <starling/kernels/cuda/sparse.hpp>

namespace starling::kernels::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error("this build has no CUDA kernels; install nvcc and build again");
}

} // namespace

int device_count() {
  return 0;
}

void wait_for(device, uintptr_t) {
  refuse();
}

void make_wait(device, uintptr_t) {
  refuse();
}

void drain() {}

void* allocate(size_t, device) {
  refuse();
}

void release(void*, device) {
  refuse();
}

void* allocate_pinned(size_t, device) {
  refuse();
}

void release_pinned(void*, device) {
  refuse();
}

void copy(void*, device, const void*, device, size_t) {
  refuse();
}

void clear(void*, size_t, device) {
  refuse();
}

bool run(const std::vector<pass>&, device) {
  refuse();
}

void run_unchecked(const pass&, device) {
  refuse();
}

std::vector<double> squared_norms(const float*, size_t, size_t, device) {
  refuse();
}

void reduce_columns(const row_operands&, const column_operation&, float*, device) {
  refuse();
}

std::vector<double> squared_distances(const row_operands&, const std::vector<row_pair>&, device) {
  refuse();
}

selection top_k(const float*, size_t, size_t, device) {
  refuse();
}

std::optional<selection> changes(const float*, const float*, size_t, size_t, device) {
  refuse();
}

void top_k_of_chunks(const float*, const std::vector<chunk>&, uint16_t*, float*, device) {
  refuse();
}

void assign(float*, const std::vector<uint32_t>&, const std::vector<float>&, device) {
  refuse();
}

bool add(float*, float, const std::vector<uint32_t>&, const std::vector<float>&, device) {
  refuse();
}

void sketch(const float*, size_t, const sketch_hash&, float*, device) {
  refuse();
}

void estimates(const float*, const sketch_hash&, float*, size_t, device) {
  refuse();
}

bool pack(const number_format&, const float*, size_t, uint8_t*, device) {
  refuse();
}

bool unpack(const number_format&, const uint8_t*, float*, size_t, device) {
  refuse();
}

} // namespace starling::kernels::cuda
