#include <starling/actors/algorithms/codecs/codec.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

decoded decode_plain(const tensor& payload, size_t size, device where) {
  if (payload.size() != size || payload.type() != dtype::float32)
    return {.result = outcome::malformed};
  auto values = payload.to(where);
  if (!kernels::all_finite(values))
    return {.result = outcome::non_finite};
  return {.dense = std::move(values)};
}

class plain_codec : public codec {
public:
  explicit plain_codec(size_t size) : size_(size) {}

  tensor encode(const tensor& values) const override { return values; }

  decoded decode(const tensor& payload, device where) const override {
    return decode_plain(payload, size_, where);
  }

  size_t usual_bytes() const override { return size_ * sizeof(float); }

private:
  size_t size_;
};

class rounding_codec : public codec {
public:
  rounding_codec(size_t size, kernels::packing form) : size_(size), form_(std::move(form)) {}

  tensor encode(const tensor& values) const override { return encode_dense(values, form_); }

  decoded decode(const tensor& payload, device where) const override {
    return payload.empty() ? decoded{.result = outcome::non_finite}
                           : decode_dense(payload, size_, form_, where);
  }

  size_t usual_bytes() const override { return dense_bytes(size_, form_); }

private:
  size_t size_;
  kernels::packing form_;
};

class top_k_codec : public codec {
public:
  top_k_codec(size_t size, size_t k, kernels::packing values)
      : size_(size), k_(k), values_(std::move(values)) {}

  tensor encode(const tensor& values) const override {
    const auto kept = kernels::top_k(values, k_);
    auto bytes = kept ? encode_sparse(*kept, values_) : tensor();
    return kept && bytes.size() > values.size_bytes() ? kernels::to_dense(*kept, {}) : bytes;
  }

  decoded decode(const tensor& payload, device where) const override {
    if (payload.empty())
      return {.result = outcome::non_finite};
    if (payload.type() == dtype::uint8)
      return decode_sparse(payload, size_, k_, values_.block_size);
    auto whole = decode_plain(payload, size_, where);
    if (whole.result != outcome::accepted)
      return whole;
    auto kept = kernels::top_k(whole.dense, k_ + 1).value();
    if (kept.indices.size() > k_)
      return {.result = outcome::malformed};
    return {.sparse = std::make_shared<sparse_vector>(std::move(kept))};
  }

  size_t usual_bytes() const override {
    return std::min(usual_sparse_bytes(size_, k_, values_), size_ * sizeof(float));
  }

private:
  size_t size_;
  size_t k_;
  kernels::packing values_;
};

class sketch_codec : public codec {
public:
  explicit sketch_codec(kernels::sketch_shape shape) : shape_(std::move(shape)) {}

  tensor encode(const tensor& values) const override {
    return kernels::all_finite(values) ? kernels::sketch(values, shape_) : tensor();
  }

  decoded decode(const tensor& payload, device where) const override {
    return payload.empty() ? decoded{.result = outcome::non_finite}
                           : decode_plain(payload, shape_.cells(), where);
  }

  size_t usual_bytes() const override { return shape_.cells() * sizeof(float); }

private:
  kernels::sketch_shape shape_;
};

} // namespace

shared_codec make_plain_codec(size_t size) {
  return std::make_shared<plain_codec>(size);
}

shared_codec make_rounding_codec(size_t size, kernels::packing form) {
  return std::make_shared<rounding_codec>(size, std::move(form));
}

shared_codec make_top_k_codec(size_t size, size_t k, kernels::packing values) {
  return std::make_shared<top_k_codec>(size, k, std::move(values));
}

shared_codec make_sketch_codec(kernels::sketch_shape shape) {
  return std::make_shared<sketch_codec>(std::move(shape));
}

} // namespace starling
