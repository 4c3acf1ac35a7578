#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include <starling/actors/algorithms/codecs/payload.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

using kernels::number_type;

constexpr uint8_t sparse_form = 1;
constexpr uint8_t dense_form = 2;
constexpr size_t header_bytes = 2;
constexpr size_t varint_bytes_max = 5;

/// A type's byte is its position here.
constexpr std::array<std::optional<number_type>, 7> types{
    number_type::float32, number_type::bf16, number_type::fp16, std::nullopt,
    number_type::int8,    number_type::sign, number_type::int4};

uint8_t byte_of(number_type type) {
  return static_cast<uint8_t>(std::ranges::find(types, type) - types.begin());
}

/// Unsigned LEB128.
void put_varint(std::vector<uint8_t>& out, size_t number) {
  for (; number >= 0x80; number >>= 7U)
    out.push_back(static_cast<uint8_t>(number | 0x80U));
  out.push_back(static_cast<uint8_t>(number));
}

/// Only the shortest spelling of a number below 2³² counts.
std::optional<uint64_t> take_varint(std::span<const uint8_t>& in) {
  uint64_t number = 0;
  for (size_t place = 0; place < std::min(in.size(), varint_bytes_max); ++place) {
    const uint8_t byte = in[place];
    number |= uint64_t{byte & 0x7FU} << (7 * place);
    if (byte >= 0x80)
      continue;
    in = in.subspan(place + 1);
    return (byte == 0 && place > 0) || number > UINT32_MAX ? std::nullopt : std::optional(number);
  }
  return std::nullopt;
}

tensor packed_after(std::span<const uint8_t> head, const tensor& values,
                    const kernels::packing& form, kernels::feedback* error = nullptr) {
  const size_t body_bytes = form.bytes_for(values.size());
  auto bytes = tensor::uninitialized(head.size() + body_bytes, {}, dtype::uint8);
  auto* out = bytes.mutable_data<uint8_t>();
  std::memcpy(out, head.data(), head.size());
  const std::span body(out + head.size(), body_bytes);
  const bool is_usable = error != nullptr ? kernels::pack(values, form, body, *error)
                                          : kernels::pack(values, form, body);
  return is_usable ? bytes : tensor();
}

/// None unless the tensor is bytes, with a whole header of that form.
std::span<const uint8_t> bytes_in(const tensor& payload, uint8_t form) {
  if (payload.type() != dtype::uint8 || payload.size() < header_bytes ||
      *payload.data<uint8_t>() != form)
    return {};
  return {payload.data<uint8_t>(), payload.size()};
}

/// Where the header, the scales and the codes of some values lie in a dense payload, and how many
/// bytes each has.
std::array<std::array<size_t, 2>, 3> runs_of_part(size_t size, const kernels::packing& form,
                                                  size_t first, size_t count) {
  const auto code_bytes = [&](size_t values) {
    return form.bytes_for(values) - form.scale_bytes_for(values);
  };
  return {{{0, header_bytes},
           {header_bytes + form.scale_bytes_for(first), form.scale_bytes_for(count)},
           {header_bytes + form.scale_bytes_for(size) + code_bytes(first), code_bytes(count)}}};
}

decoded unpacked(std::span<const uint8_t> in, size_t size, const kernels::packing& form,
                 device where) {
  if (in.size() != form.bytes_for(size))
    return {.result = outcome::malformed};
  auto values = tensor::uninitialized(size, where);
  if (kernels::unpack(in, form, values))
    return {.dense = std::move(values)};
  return {.result = kernels::all_finite(values) ? outcome::malformed : outcome::non_finite};
}

} // namespace

tensor decoded::added_to(const tensor& base, float factor) const {
  if (!sparse)
    return kernels::weighted_sum(
        std::array<kernels::term, 2>{{{1, base}, {factor, dense.to(base.where())}}});
  auto sum = kernels::scaled(1, base);
  kernels::add(sum, factor, *sparse);
  return sum;
}

tensor encode_sparse(const sparse_vector& entries, const kernels::packing& values) {
  std::vector<uint8_t> head{sparse_form, byte_of(values.type)};
  put_varint(head, entries.size);
  put_varint(head, entries.indices.size());
  for (size_t next = 0; const uint32_t index : entries.indices) {
    put_varint(head, index - next);
    next = size_t{index} + 1;
  }
  return packed_after(head, tensor::of(entries.values), values);
}

tensor encode_dense(const tensor& values, const kernels::packing& form, kernels::feedback* error) {
  return packed_after(std::array{dense_form, byte_of(form.type)}, values, form, error);
}

decoded decode_sparse(const tensor& bytes, size_t size, size_t count_max, size_t block_size) {
  auto in = bytes_in(bytes, sparse_form);
  const auto type = in.empty() || in[1] >= types.size() ? std::nullopt : types.at(in[1]);
  if (!type || type == number_type::int4)
    return {.result = outcome::malformed};
  in = in.subspan(header_bytes);
  const auto count = take_varint(in) == size ? take_varint(in) : std::nullopt;
  if (!count || *count > std::min(count_max, in.size()))
    return {.result = outcome::malformed};
  sparse_vector entries{.size = size, .indices = std::vector<uint32_t>(*count)};
  for (uint64_t next = 0; uint32_t& index : entries.indices) {
    const auto gap = take_varint(in);
    if (!gap || next + *gap >= size)
      return {.result = outcome::malformed};
    index = static_cast<uint32_t>(next + *gap);
    next += *gap + 1;
  }
  auto values = unpacked(in, *count, {.type = *type, .block_size = block_size}, {});
  if (values.result != outcome::accepted)
    return values;
  entries.values.assign(values.dense.values().begin(), values.dense.values().end());
  return {.sparse = std::make_shared<sparse_vector>(std::move(entries))};
}

decoded decode_dense(const tensor& bytes, size_t size, const kernels::packing& form, device where) {
  const auto in = bytes_in(bytes, dense_form);
  if (in.empty() || in[1] != byte_of(form.type))
    return {.result = outcome::malformed};
  return unpacked(in.subspan(header_bytes), size, form, where);
}

bool decode_dense_into(const tensor& bytes, const kernels::packing& form, tensor values) {
  const auto in = bytes_in(bytes, dense_form);
  return in.size() == dense_bytes(values.size(), form) && in[1] == byte_of(form.type) &&
         kernels::unpack(in.subspan(header_bytes), form, values);
}

tensor dense_part(const tensor& bytes, size_t size, const kernels::packing& form, size_t first,
                  size_t count) {
  auto part = tensor::uninitialized(dense_bytes(count, form), {}, dtype::uint8);
  auto* out = part.mutable_data<uint8_t>();
  for (const auto [offset, length] : runs_of_part(size, form, first, count))
    out = std::copy_n(bytes.data<uint8_t>() + offset, length, out);
  return part;
}

void put_dense_part(tensor& bytes, size_t size, const kernels::packing& form, size_t first,
                    const tensor& part, size_t count) {
  const auto* in = part.data<uint8_t>();
  for (const auto [offset, length] : runs_of_part(size, form, first, count))
    std::copy_n(std::exchange(in, in + length), length, bytes.mutable_data<uint8_t>() + offset);
}

shared_sparse saved_sparse(const saved_state& in, const std::string& name, size_t size) {
  auto entries = decode_sparse(in.any(name), size, size).sparse;
  if (!entries)
    saved_state::refuse(name);
  return entries;
}

size_t usual_sparse_bytes(size_t size, size_t count, const kernels::packing& values) {
  std::vector<uint8_t> head(header_bytes);
  put_varint(head, size);
  put_varint(head, count);
  // A gap takes a further byte if 128 places in a row are empty, another for 128², and so on.
  const double empty_share = 1 - static_cast<double>(count) / static_cast<double>(size);
  double gap_bytes = 1;
  for (size_t places = 128; places < size; places *= 128)
    gap_bytes += std::pow(empty_share, places);
  return head.size() + static_cast<size_t>(gap_bytes * static_cast<double>(count)) +
         values.bytes_for(count);
}

size_t dense_bytes(size_t size, const kernels::packing& form) {
  return header_bytes + form.bytes_for(size);
}

} // namespace starling
