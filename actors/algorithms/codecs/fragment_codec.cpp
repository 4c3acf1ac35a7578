#include <algorithm>

#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {

bool fragment_codec::exists_for(config::codec_kind kind) {
  using enum config::codec_kind;
  return kind == none || kind == bf16 || kind == fp16 || kind == int8 || kind == int4;
}

fragment_codec::fragment_codec(config::codec_kind kind, size_t block_size)
    : form_{.block_size = block_size} {
  using enum kernels::number_type;
  if (kind == config::codec_kind::int8 || kind == config::codec_kind::int4)
    form_.type = kind == config::codec_kind::int8 ? int8 : int4;
  else if (kind != config::codec_kind::none)
    form_.type = kind == config::codec_kind::bf16 ? bf16 : fp16;
}

tensor fragment_codec::encode(const tensor& values, kernels::feedback* error) const {
  return is_exact() ? values : encode_dense(values, form_, error);
}

bool fragment_codec::decode_into(const tensor& payload, tensor part) const {
  if (!is_exact())
    return decode_dense_into(payload, form_, std::move(part));
  const auto values = decode(payload, part.size());
  std::copy_n(values.data(), values.size(), part.mutable_data());
  return !values.empty();
}

tensor fragment_codec::decode(const tensor& payload, size_t size) const {
  if (is_exact())
    return payload.size() == size && payload.type() == dtype::float32 ? payload.shared_on_host()
                                                                      : tensor();
  auto values = decode_dense(payload, size, form_, {});
  return values.result == outcome::accepted ? std::move(values.dense) : tensor();
}

tensor fragment_codec::part_of(const tensor& payload, size_t size, extent part) const {
  if (payload.empty() || part.size == size)
    return payload;
  return is_exact() ? payload.part(part.first, part.size)
                    : dense_part(payload, size, form_, part.first, part.size);
}

void fragment_codec::put_part(tensor& whole, size_t size, extent place, const tensor& part) const {
  if (whole.empty())
    whole = is_exact() ? tensor::uninitialized(size)
                       : tensor::uninitialized(dense_bytes(size, form_), {}, dtype::uint8);
  if (is_exact())
    std::copy_n(part.data(), part.size(), whole.mutable_data() + place.first);
  else
    put_dense_part(whole, size, form_, place.first, part, place.size);
}

bool fragment_codec::is_finite(const tensor& payload) const {
  return !payload.empty() && (!is_exact() || kernels::all_finite(payload));
}

} // namespace starling
