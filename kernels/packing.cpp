#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include <starling/kernels/cpu/packing.hpp>
#include <starling/kernels/cuda/packing.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/packing.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling::kernels {
namespace {

static_assert(std::endian::native == std::endian::little, "numbers are packed as they are held");

sign_format sign_format_of(const std::vector<size_t>& parts, size_t size) {
  if (parts.empty())
    return {.starts = {0, size}};
  sign_format format{.starts = {0}};
  for (const size_t part : parts)
    format.starts.push_back(format.starts.back() + part);
  invariant(format.starts.back() == size, "the parts cover the values");
  return format;
}

number_format format_of(const packing& form, size_t size) {
  switch (form.type) {
    case number_type::bf16:
      return bf16_format{};
    case number_type::fp16:
      return fp16_format{};
    case number_type::int8:
      return int8_format{form.block_size};
    case number_type::int4:
      invariant(form.block_size % 2 == 0, "a block of int4 ends with a byte");
      return int4_format{form.block_size};
    case number_type::sign:
      return sign_format_of(form.parts, size);
    case number_type::float32:
      break;
  }
  return float32_format{};
}

size_t scale_count(const packing& form, size_t size) {
  if (form.type == number_type::sign)
    return form.parts.empty() ? 1 : form.parts.size();
  if (form.type != number_type::int8 && form.type != number_type::int4)
    return 0;
  invariant(form.block_size > 0, "a block has a value");
  return int8_format{form.block_size}.blocks_before(size);
}

size_t bits_per_value(number_type type) {
  switch (type) {
    case number_type::bf16:
    case number_type::fp16:
      return 16;
    case number_type::int8:
      return 8;
    case number_type::int4:
      return 4;
    case number_type::sign:
      return 1;
    case number_type::float32:
      break;
  }
  return 32;
}

bool has_sound_scales(std::span<const uint8_t> bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    float scale = 0;
    std::memcpy(&scale, &bytes[i * sizeof(scale)], sizeof(scale));
    if (!std::isfinite(scale) || scale < 0)
      return false;
  }
  return true;
}

bool has_sound_int4(std::span<const uint8_t> codes, size_t size) {
  // Sixteen codes at a time: with each 8 made a 0, subtracting 1 borrows only where one was.
  constexpr uint64_t ones = 0x1111111111111111;
  uint64_t eights = 0;
  const auto look_at = [&](size_t first, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, &codes[first], count);
    word ^= 8 * ones;
    eights |= (word - ones) & ~word & (8 * ones);
  };
  size_t first = 0;
  for (; first + sizeof(uint64_t) <= codes.size(); first += sizeof(uint64_t))
    look_at(first, sizeof(uint64_t));
  if (first < codes.size())
    look_at(first, codes.size() - first);
  return eights == 0 && (size % 2 == 0 || codes.back() < 16);
}

} // namespace

size_t packing::scale_bytes_for(size_t size) const {
  return scale_count(*this, size) * sizeof(float);
}

size_t packing::bytes_for(size_t size) const {
  return scale_bytes_for(size) + (size * bits_per_value(type) + 7) / 8;
}

bool pack(const tensor& values, const packing& form, std::span<uint8_t> out) {
  const size_t size = values.size();
  invariant(out.size() == form.bytes_for(size), "there is just room for the packed values");
  const auto format = format_of(form, size);
  return values.where().is_cuda()
             ? cuda::pack(format, values.data(), size, out.data(), values.where())
             : cpu::pack(format, values.data(), size, out.data());
}

bool pack(const tensor& values, const packing& form, std::span<uint8_t> out, feedback& error) {
  const size_t size = values.size();
  const auto residual = error.residual.to(values.where());
  if (error.left.empty() || values.where().is_cuda())
    error.left = tensor::uninitialized(size, values.where());
  invariant(out.size() == form.bytes_for(size) && error.left.size() == size &&
                (residual.empty() || residual.size() == size) && form.type != number_type::sign,
            "the values, their residuals and their bytes fit together");
  if (!values.where().is_cuda())
    return cpu::pack(format_of(form, size), values.data(), size, out.data(),
                     {residual.data(), error.factor, error.left.mutable_data()});
  const auto wanted =
      residual.empty() ? values
                       : weighted_sum(std::array<term, 2>{{{1, values}, {error.factor, residual}}});
  if (!pack(wanted, form, out) || !unpack(out, form, error.left))
    return false;
  error.left = weighted_sum(std::array<term, 2>{{{1, wanted}, {-1, error.left}}});
  return true;
}

bool unpack(std::span<const uint8_t> bytes, const packing& form, tensor& values) {
  const size_t size = values.size();
  invariant(bytes.size() == form.bytes_for(size), "the bytes are as many as the values need");
  const auto format = format_of(form, size);
  const bool finite =
      values.where().is_cuda()
          ? cuda::unpack(format, bytes.data(), values.mutable_data(), size, values.where())
          : cpu::unpack(format, bytes.data(), values.mutable_data(), size);
  return finite && has_sound_scales(bytes, scale_count(form, size)) &&
         (form.type != number_type::int4 ||
          has_sound_int4(bytes.subspan(form.scale_bytes_for(size)), size));
}

} // namespace starling::kernels
