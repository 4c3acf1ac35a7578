#include <cmath>
#include <cstring>
#include <numeric>

#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>

#include <starling/kernels/cuda/device_array.hpp>
#include <starling/kernels/cuda/launch.hpp>
#include <starling/kernels/cuda/packing.hpp>

namespace starling::kernels::cuda {
namespace {

constexpr unsigned warp_threads = 32;
constexpr unsigned whole_warp = 0xFFFFFFFF;
/// The blocks (p, y) of a grid share the values of part p.
constexpr unsigned blocks_per_part = 128;
constexpr size_t threads_per_part = size_t{blocks_per_part} * block_threads;

template <class Format>
__global__ void encode_floats(const float* values, size_t size, typename Format::code* codes,
                              int* failed) {
  for (size_t i = thread_index(); i < size; i += thread_count()) {
    codes[i] = Format::encode(values[i]);
    if (magnitude_of(values[i]) >= Format::overflow)
      atomicOr(failed, 1);
  }
}

template <class Format>
__global__ void decode_floats(const typename Format::code* codes, float* out, size_t size,
                              int* failed) {
  for (size_t i = thread_index(); i < size; i += thread_count()) {
    out[i] = Format::decode(codes[i]);
    if (!isfinite(out[i]))
      atomicOr(failed, 1);
  }
}

/// A warp takes on all the values that share a scale.
template <class Format>
__global__ void encode_blocks(const Format format, const float* values, size_t size, float* scales,
                              uint8_t* codes, int* failed) {
  const unsigned lane = threadIdx.x % warp_threads;
  for (size_t block = thread_index() / warp_threads; block < format.blocks_before(size);
       block += thread_count() / warp_threads) {
    const size_t start = block * format.block_size;
    const size_t end = size - start < format.block_size ? size : start + format.block_size;
    uint32_t largest = 0;
    for (size_t i = start + lane; i < end; i += warp_threads)
      largest = umax(largest, magnitude_of(values[i]));
    for (int gap = warp_threads / 2; gap > 0; gap /= 2)
      largest = umax(largest, __shfl_xor_sync(whole_warp, largest, gap));
    const float scale = Format::scale_for(largest);
    constexpr size_t each = Format::values_per_byte;
    for (size_t i = start + lane * each; i < end; i += warp_threads * each)
      codes[i / each] = Format::encode(values + i, end - i < each ? end - i : each, scale);
    if (lane == 0)
      scales[block] = scale;
    if (!Format::is_usable(scale))
      atomicOr(failed, 1);
  }
}

template <class Format>
__global__ void decode_blocks(const Format format, const float* scales, const uint8_t* codes,
                              float* out, size_t size, int* failed) {
  for (size_t i = thread_index(); i < size; i += thread_count()) {
    out[i] = Format::decode(codes[i / Format::values_per_byte], i % Format::values_per_byte,
                            scales[i / format.block_size]);
    if (!isfinite(out[i]))
      atomicOr(failed, 1);
  }
}

__device__ size_t thread_in_part() {
  return size_t{blockIdx.y} * block_threads + threadIdx.x;
}

__global__ void sum_magnitudes(const float* values, const size_t* starts, double* sums) {
  using block_reduce = cub::BlockReduce<double, block_threads>;
  __shared__ block_reduce::TempStorage scratch;
  const size_t part = blockIdx.x;
  double sum = 0;
  for (size_t i = starts[part] + thread_in_part(); i < starts[part + 1]; i += threads_per_part)
    sum += fabsf(values[i]);
  sum = block_reduce(scratch).Sum(sum);
  if (threadIdx.x == 0)
    sums[part * blocks_per_part + blockIdx.y] = sum;
}

__global__ void encode_signs(const float* values, size_t size, uint8_t* bits) {
  for (size_t byte = thread_index(); byte * 8 < size; byte += thread_count()) {
    unsigned signs = 0;
    for (size_t bit = 0; bit < 8 && byte * 8 + bit < size; ++bit)
      signs |= values[byte * 8 + bit] < 0 ? 1U << bit : 0;
    bits[byte] = static_cast<uint8_t>(signs);
  }
}

__global__ void decode_signs(const float* scales, const uint8_t* bits, const size_t* starts,
                             float* out) {
  const size_t part = blockIdx.x;
  for (size_t i = starts[part] + thread_in_part(); i < starts[part + 1]; i += threads_per_part)
    out[i] = sign_format::decode(bits, i, scales[part]);
}

dim3 grid_for(const sign_format& format) {
  return {static_cast<unsigned>(format.parts()), blocks_per_part};
}

template <class Format>
bool pack_as(const gpu_scope& gpu, Format /*format*/, const float* values, size_t size,
             uint8_t* out) {
  const device_array<typename Format::code> codes(gpu, size);
  return without_failure(gpu, [&](int* failed, readback& results) {
    launch(gpu, encode_floats<Format>, blocks_for(size), values, size, codes.get(), failed);
    codes.add_to(results, out);
  });
}

template <class Format>
bool unpack_as(const gpu_scope& gpu, Format /*format*/, const uint8_t* bytes, float* out,
               size_t size) {
  const auto codes = device_array<typename Format::code>::copy_of(gpu, bytes, size);
  return without_failure(gpu, [&](int* failed, readback&) {
    launch(gpu, decode_floats<Format>, blocks_for(size), codes.get(), out, size, failed);
  });
}

template <unsigned Bits>
bool pack_as(const gpu_scope& gpu, scaled_format<Bits> format, const float* values, size_t size,
             uint8_t* out) {
  const size_t blocks = format.blocks_before(size);
  const device_array<float> scales(gpu, blocks);
  const device_array<uint8_t> codes(gpu, format.bytes_for(size));
  return without_failure(gpu, [&](int* failed, readback& results) {
    launch(gpu, encode_blocks<scaled_format<Bits>>, blocks_for(blocks * warp_threads), format,
           values, size, scales.get(), codes.get(), failed);
    scales.add_to(results, out);
    codes.add_to(results, out + blocks * sizeof(float));
  });
}

template <unsigned Bits>
bool unpack_as(const gpu_scope& gpu, scaled_format<Bits> format, const uint8_t* bytes, float* out,
               size_t size) {
  const size_t blocks = format.blocks_before(size);
  const auto scales = device_array<float>::copy_of(gpu, bytes, blocks);
  const auto codes =
      device_array<uint8_t>::copy_of(gpu, bytes + blocks * sizeof(float), format.bytes_for(size));
  return without_failure(gpu, [&](int* failed, readback&) {
    launch(gpu, decode_blocks<scaled_format<Bits>>, blocks_for(size), format, scales.get(),
           codes.get(), out, size, failed);
  });
}

bool pack_as(const gpu_scope& gpu, const sign_format& format, const float* values, size_t size,
             uint8_t* out) {
  const device_array<size_t> starts(gpu, format.starts);
  const device_array<double> device_sums(gpu, format.parts() * blocks_per_part);
  const device_array<uint8_t> bits(gpu, (size + 7) / 8);
  launch(gpu, sum_magnitudes, grid_for(format), values, starts.get(), device_sums.get());
  launch(gpu, encode_signs, blocks_for((size + 7) / 8), values, size, bits.get());
  readback results(gpu);
  bits.add_to(results, out + format.parts() * sizeof(float));
  std::vector<double> sums(format.parts() * blocks_per_part);
  device_sums.add_to(results, sums.data());
  results.wait();
  bool finite = true;
  for (size_t part = 0; part < format.parts(); ++part) {
    const double* first = &sums[part * blocks_per_part];
    const float scale =
        format.scale_for(part, std::accumulate(first, first + blocks_per_part, 0.0));
    std::memcpy(out + part * sizeof(scale), &scale, sizeof(scale));
    finite = finite && std::isfinite(scale);
  }
  return finite;
}

bool unpack_as(const gpu_scope& gpu, const sign_format& format, const uint8_t* bytes, float* out,
               size_t size) {
  const device_array<size_t> starts(gpu, format.starts);
  const auto scales = device_array<float>::copy_of(gpu, bytes, format.parts());
  const auto bits =
      device_array<uint8_t>::copy_of(gpu, bytes + format.parts() * sizeof(float), (size + 7) / 8);
  launch(gpu, decode_signs, grid_for(format), scales.get(), bits.get(), starts.get(), out);
  return true;
}

} // namespace

bool pack(const number_format& format, const float* values, size_t size, uint8_t* out,
          device where) {
  const gpu_scope gpu(where);
  return std::visit([&](const auto& as) { return pack_as(gpu, as, values, size, out); }, format);
}

bool unpack(const number_format& format, const uint8_t* bytes, float* out, size_t size,
            device where) {
  const gpu_scope gpu(where);
  return std::visit([&](const auto& as) { return unpack_as(gpu, as, bytes, out, size); }, format);
}

} // namespace starling::kernels::cuda
