#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include <starling/kernels/cpu/blocks.hpp>
#include <starling/kernels/cpu/packing.hpp>
#include <starling/kernels/cpu/targets.hpp>

// Highway compiles this file once for each instruction set, as it does backend.cpp.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "starling/kernels/cpu/packing.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace starling::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include <starling/kernels/cpu/marks.hpp>

/// Element `i` of an array at any alignment.
template <class T>
HWY_INLINE T load(const uint8_t* bytes, size_t i) {
  T value;
  std::memcpy(&value, bytes + i * sizeof(T), sizeof(T));
  return value;
}

template <class T>
HWY_INLINE void store(uint8_t* bytes, size_t i, T value) {
  std::memcpy(bytes + i * sizeof(T), &value, sizeof(T));
}

/// Calls `work(first, last)` for each block of the threads. Returns whether all calls gave true.
template <class Work>
bool all_blocks(size_t size, Work work) {
  std::atomic<bool> all = true;
  for_each_block(size, [&](size_t first, size_t last) {
    if (!work(first, last))
      all = false;
  });
  return all;
}

/// Calls `work(part, begin, end)` for the share that each part has of the values first..last-1.
template <class Work>
void for_each_part(const sign_format& format, size_t first, size_t last, Work work) {
  const auto& starts = format.starts;
  for (size_t part = std::ranges::upper_bound(starts, first) - starts.begin() - 1;
       starts[part] < last; ++part)
    work(part, std::max(first, starts[part]), std::min(last, starts[part + 1]));
}

template <class Format>
HWY_NOINLINE bool encode_floats(const float* values, size_t first, size_t last, uint8_t* codes) {
  uint32_t largest = 0;
  for (size_t i = first; i < last; ++i) {
    largest = std::max(largest, magnitude_of(values[i]));
    store(codes, i, Format::encode(values[i]));
  }
  return largest < Format::overflow;
}

template <class Format>
HWY_NOINLINE bool decode_floats(const uint8_t* codes, size_t first, size_t last, float* out) {
  uint32_t largest = 0;
  for (size_t i = first; i < last; ++i) {
    out[i] = Format::decode(load<typename Format::code>(codes, i));
    largest = std::max(largest, magnitude_of(out[i]));
  }
  return largest < infinite_magnitude;
}

/// Calls `work(byte, first, count)` for the values that share each byte. The whole bytes have a
/// constant count, so that their loop vectorises.
template <class Format, class Work>
HWY_INLINE void for_each_byte(size_t size, Work work) {
  constexpr size_t each = Format::values_per_byte;
#pragma omp simd // The work may be in place, which the compiler's own check would not allow.
  for (size_t byte = 0; byte < size / each; ++byte)
    work(byte, byte * each, each);
  if (size % each != 0)
    work(size / each, size - size % each, size % each);
}

HWY_INLINE uint32_t largest_magnitude(const float* values, size_t size) {
  uint32_t largest = 0;
  for (size_t i = 0; i < size; ++i)
    largest = std::max(largest, magnitude_of(values[i]));
  return largest;
}

/// Returns the scale.
template <class Format>
HWY_NOINLINE float encode_block(const float* values, size_t size, uint8_t* codes) {
  const float scale = Format::scale_for(largest_magnitude(values, size));
  for_each_byte<Format>(size, [=](size_t byte, size_t first, size_t count) {
    codes[byte] = Format::encode(values + first, count, scale);
  });
  return scale;
}

template <class Format>
HWY_NOINLINE bool decode_block(const uint8_t* codes, size_t size, float scale, float* out) {
  for_each_byte<Format>(size, [=](size_t byte, size_t first, size_t count) {
    const uint8_t code = codes[byte];
    for (size_t place = 0; place < count; ++place)
      out[first + place] = Format::decode(code, place, scale);
  });
  // No code is over twice the largest that a packer makes.
  return Format::is_usable(2 * scale) || largest_magnitude(out, size) < infinite_magnitude;
}

/// So many floats stay in the first cache from one loop over them to the next.
constexpr size_t cached_values = 1024;

HWY_NOINLINE void add_scaled(const float* values, float factor, const float* more, size_t size,
                             float* out) {
  for (size_t i = 0; i < size; ++i)
    out[i] = values[i] + factor * more[i];
}

template <class Format>
HWY_NOINLINE void keep_rounding_errors(const float* values, size_t first, size_t last,
                                       float* left) {
#pragma omp simd // `left` may be `values`, which the compiler's own check would not allow.
  for (size_t i = first; i < last; ++i)
    left[i] = values[i] - Format::decode(Format::encode(values[i]));
}

template <class Format>
HWY_NOINLINE void keep_block_errors(const float* values, const uint8_t* codes, size_t size,
                                    float scale, float* left) {
  for_each_byte<Format>(size, [=](size_t byte, size_t first, size_t count) {
    const uint8_t code = codes[byte];
    for (size_t place = 0; place < count; ++place)
      left[first + place] = values[first + place] - Format::decode(code, place, scale);
  });
}

struct is_negative {
  const float* values;

  template <class Tag>
  HWY_INLINE auto operator()(Tag tag, size_t i) const {
    return hn::Lt(hn::LoadU(tag, values + i), hn::Zero(tag));
  }
};

HWY_NOINLINE void encode_signs(const float* values, size_t size, uint8_t* bits) {
  block_marks marks;
  mark<float>(is_negative{values}, size, marks);
  std::memcpy(bits, marks.data(), (size + 7) / 8);
}

HWY_NOINLINE void decode_signs(const uint8_t* bits, size_t first, size_t last, float scale,
                               float* out) {
  constexpr hn::ScalableTag<float> floats;
  size_t i = first;
  for (; i < last && i % word_bits != 0; ++i)
    out[i] = sign_format::decode(bits, i, scale);
  for (; i + word_bits <= last; i += word_bits) {
    const auto word = load<uint64_t>(bits, i / word_bits);
    for (size_t lane = 0; lane < word_bits; lane += hn::MaxLanes(floats)) {
      const uint64_t rest = word >> lane;
      const auto negative = hn::LoadMaskBits(floats, reinterpret_cast<const uint8_t*>(&rest));
      hn::StoreU(hn::IfThenElse(negative, hn::Set(floats, -scale), hn::Set(floats, scale)), floats,
                 out + i + lane);
    }
  }
  for (; i < last; ++i)
    out[i] = sign_format::decode(bits, i, scale);
}

HWY_NOINLINE double magnitude_sum(const float* values, size_t size) {
  // A fixed number of partial sums keeps the order of additions the same for any vector width.
  constexpr size_t width = 16;
  std::array<double, width> sums{};
  size_t i = 0;
  for (; i + width <= size; i += width)
    for (size_t lane = 0; lane < width; ++lane)
      sums[lane] += std::abs(values[i + lane]);
  for (; i < size; ++i)
    sums[0] += std::abs(values[i]);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

struct packer {
  const float* values;
  size_t size;
  uint8_t* out;
  feedback error;

  /// What is to be packed, of which first..last-1 is ready.
  const float* wanted(size_t first, size_t last) const {
    if (error.residual == nullptr)
      return values;
    add_scaled(values + first, error.factor, error.residual + first, last - first,
               error.left + first);
    return error.left;
  }

  template <class Format>
  bool operator()(Format /*format*/) const {
    return all_blocks(size, [&](size_t first, size_t last) {
      bool usable = true;
      for (size_t end = 0; first < last; first = end) {
        end = std::min(last, first + cached_values);
        const float* from = wanted(first, end);
        usable = encode_floats<Format>(from, first, end, out) && usable;
        if (error.left != nullptr)
          keep_rounding_errors<Format>(from, first, end, error.left);
      }
      return usable;
    });
  }

  template <unsigned Bits>
  bool operator()(scaled_format<Bits> format) const {
    using Format = scaled_format<Bits>;
    uint8_t* codes = out + format.blocks_before(size) * sizeof(float);
    return all_blocks(size, [&](size_t first, size_t last) {
      bool usable = true;
      for (size_t block = format.blocks_before(first), end = format.blocks_before(last);
           block < end; ++block) {
        const size_t start = block * format.block_size;
        const size_t count = std::min(format.block_size, size - start);
        const float* from = wanted(start, start + count) + start;
        uint8_t* own = codes + Format::bytes_for(start);
        const float scale = encode_block<Format>(from, count, own);
        if (error.left != nullptr)
          keep_block_errors<Format>(from, own, count, scale, error.left + start);
        store(out, block, scale);
        usable = usable && Format::is_usable(scale);
      }
      return usable;
    });
  }

  bool operator()(const sign_format& format) const {
    // Where a block meets a part, the sum of their numbers is unique, since neither ever falls.
    std::vector<double> sums(blocks_in(size) + format.parts());
    for_each_block(size, [&](size_t first, size_t last) {
      encode_signs(values + first, last - first, out + format.parts() * sizeof(float) + first / 8);
      for_each_part(format, first, last, [&](size_t part, size_t begin, size_t end) {
        sums[first / block_size + part] = magnitude_sum(values + begin, end - begin);
      });
    });
    bool finite = true;
    for (size_t part = 0; part < format.parts(); ++part) {
      const double sum =
          std::accumulate(sums.data() + part + format.starts[part] / block_size,
                          sums.data() + part + blocks_in(format.starts[part + 1]), 0.0);
      store(out, part, format.scale_for(part, sum));
      finite = finite && std::isfinite(sum);
    }
    return finite;
  }
};

struct unpacker {
  const uint8_t* bytes;
  float* out;
  size_t size;

  template <class Format>
  bool operator()(Format /*format*/) const {
    return all_blocks(size, [&](size_t first, size_t last) {
      return decode_floats<Format>(bytes, first, last, out);
    });
  }

  template <unsigned Bits>
  bool operator()(scaled_format<Bits> format) const {
    using Format = scaled_format<Bits>;
    const uint8_t* codes = bytes + format.blocks_before(size) * sizeof(float);
    return all_blocks(size, [&](size_t first, size_t last) {
      bool finite = true;
      for (size_t block = format.blocks_before(first), end = format.blocks_before(last);
           block < end; ++block) {
        const size_t start = block * format.block_size;
        const size_t count = std::min(format.block_size, size - start);
        if (!decode_block<Format>(codes + Format::bytes_for(start), count,
                                  load<float>(bytes, block), out + start))
          finite = false;
      }
      return finite;
    });
  }

  bool operator()(const sign_format& format) const {
    const uint8_t* bits = bytes + format.parts() * sizeof(float);
    for_each_block(size, [&](size_t first, size_t last) {
      for_each_part(format, first, last, [&](size_t part, size_t begin, size_t end) {
        decode_signs(bits, begin, end, load<float>(bytes, part), out);
      });
    });
    return true;
  }
};

// NOLINTBEGIN(readability-non-const-parameter): the visitors write to `out`.
bool pack_all(const number_format& format, const float* values, size_t size, uint8_t* out,
              feedback error) {
  return std::visit(packer{.values = values, .size = size, .out = out, .error = error}, format);
}

bool unpack_all(const number_format& format, const uint8_t* bytes, float* out, size_t size) {
  return std::visit(unpacker{.bytes = bytes, .out = out, .size = size}, format);
}
// NOLINTEND(readability-non-const-parameter)

} // namespace
} // namespace starling::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace starling::kernels::cpu {
namespace {

HWY_EXPORT(pack_all);
HWY_EXPORT(unpack_all);

} // namespace

bool pack(const number_format& format, const float* values, size_t size, uint8_t* out,
          feedback error) {
  return HWY_DYNAMIC_DISPATCH(pack_all)(format, values, size, out, error);
}

bool unpack(const number_format& format, const uint8_t* bytes, float* out, size_t size) {
  return HWY_DYNAMIC_DISPATCH(unpack_all)(format, bytes, out, size);
}

} // namespace starling::kernels::cpu
#endif
