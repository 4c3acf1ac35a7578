#include <cmath>
#include <numeric>

#include <starling/actors/algorithms/codecs/bit_stream.hpp>
#include <starling/actors/algorithms/codecs/sparseloco.hpp>
#include <starling/kernels/number_formats.hpp>

namespace starling {
namespace {

using kernels::bf16_format;
using kernels::chunk;

constexpr uint8_t chunked_form = 3;
constexpr size_t chunk_side = 64;
constexpr unsigned count_bits = 12;
constexpr unsigned level_bits = 15; ///< A bf16 without its sign.
constexpr unsigned code_bits = 2;
constexpr size_t chunk_head_bits = 1 + 2 * level_bits;

/// A matrix with short rows has taller chunks, and so a vector has runs of 4,096.
std::vector<chunk> chunks_of(std::span<const slice> tensors, double density) {
  std::vector<chunk> chunks;
  size_t results = 0;
  for (size_t first = 0; const auto& own : tensors) {
    const size_t rows = own.size / own.row_size;
    const size_t band = chunk::size_max / std::min(own.row_size, chunk_side);
    for (size_t row = 0; row < rows; row += band) {
      for (size_t column = 0; column < own.row_size; column += chunk_side) {
        chunk next{.first = first + row * own.row_size + column,
                   .row_size = own.row_size,
                   .rows = static_cast<uint32_t>(std::min(band, rows - row)),
                   .columns = static_cast<uint32_t>(std::min(chunk_side, own.row_size - column)),
                   .first_result = results};
        next.k =
            std::clamp(static_cast<uint32_t>(std::lround(density * next.size())), 1U, next.size());
        results += chunks.emplace_back(next).k;
      }
    }
    first += own.size;
  }
  return chunks;
}

/// How many low bits of a gap are sent as they are, in Rice's code.
unsigned plain_bits_of(const chunk& own) {
  return static_cast<unsigned>(
      std::max<int>(static_cast<int>(std::bit_width(own.size() / own.k)) - 2, 0));
}

/// A chunk's values become plus or minus one of two levels: the mean of the magnitudes that are
/// above the mean, or that of the others.
struct levels {
  uint32_t count = 0; ///< Of the values that are not zero.
  float middle = 0;
  std::array<float, 2> means{};

  explicit levels(std::span<const float> values) {
    double sum = 0;
    for (const float value : values) {
      sum += std::abs(value);
      count += static_cast<uint32_t>(kernels::magnitude_of(value) != 0);
    }
    middle = static_cast<float>(sum / std::max(count, 1U));
    double large_sum = 0;
    uint32_t large_count = 0;
    for (const float value : values) {
      large_sum += kernels::float_of(kernels::magnitude_of(value) & (0 - largeness_of(value)));
      large_count += largeness_of(value);
    }
    means = {static_cast<float>((sum - large_sum) / std::max(count - large_count, 1U)),
             static_cast<float>(large_sum / std::max(large_count, 1U))};
  }

  /// 1 above the middle, else 0. A branch would be mispredicted half of the time.
  uint32_t largeness_of(float value) const {
    return (kernels::bits_of(middle) - kernels::magnitude_of(value)) >> 31U;
  }

  bool fit() const {
    return std::ranges::all_of(
        means, [](float mean) { return kernels::magnitude_of(mean) < bf16_format::overflow; });
  }
};

class sparseloco_codec : public codec {
public:
  sparseloco_codec(std::span<const slice> tensors, double density)
      : chunks_(chunks_of(tensors, density)) {
    double usual_bits = 0;
    size_t bits_max = 0;
    for (const auto& own : chunks_) {
      size_ += own.size();
      const unsigned plain = plain_bits_of(own);
      const size_t fixed = chunk_head_bits + size_t{own.k} * (1 + plain + code_bits);
      // The chance that so many places in a row are empty.
      const double longer = std::pow(1 - static_cast<double>(own.k) / own.size(), 1U << plain);
      usual_bits += static_cast<double>(fixed) + own.k * longer / (1 - longer);
      bits_max += fixed + count_bits + (own.size() >> plain);
    }
    usual_bytes_ = 2 + static_cast<size_t>(usual_bits / 8);
    bytes_max_ = 2 + bits_max / 8;
  }

  tensor encode(const tensor& values) const override {
    const auto tops = kernels::top_k_of_chunks(values, chunks_);
    auto bytes = tensor::uninitialized(bytes_max_ + sizeof(uint64_t), {}, dtype::uint8);
    bit_writer out(bytes.mutable_data<uint8_t>());
    out.put(chunked_form, 8);
    for (const auto& own : chunks_)
      if (!put_chunk(out, own, &tops.places[own.first_result],
                     std::span(tops.values).subspan(own.first_result, own.k)))
        return {};
    return bytes.part(0, out.bytes());
  }

  decoded decode(const tensor& payload, device /*where*/) const override {
    if (payload.empty())
      return {.result = outcome::non_finite};
    if (payload.type() != dtype::uint8)
      return {.result = outcome::malformed};
    bit_reader in({payload.data<uint8_t>(), payload.size()});
    auto all = std::make_shared<sparse_vector>(size_);
    bool is_sound = in.take(8) == chunked_form;
    std::vector<entry> band;
    for (auto own = chunks_.begin(); is_sound && own != chunks_.end(); ++own) {
      is_sound = take_chunk(in, *own, band);
      if (own + 1 == chunks_.end() || own[1].first > own->index_of(own->size() - 1))
        append_by_rows(band, own->rows, *all);
    }
    if (!is_sound || !in.is_at_the_end())
      return {.result = outcome::malformed};
    return {.sparse = std::move(all)};
  }

  size_t usual_bytes() const override { return usual_bytes_; }

private:
  struct entry {
    uint32_t row;
    uint32_t index;
    float value;
  };

  static bool put_chunk(bit_writer& stream, const chunk& own, const uint16_t* places,
                        std::span<const float> values) {
    const levels scale(values);
    auto out = stream; // A copy can stay in registers.
    out.put(scale.count == own.k ? 1 : 0, 1);
    if (scale.count != own.k)
      out.put(scale.count, count_bits);
    if (!scale.fit())
      return false;
    if (scale.count > 0)
      for (const float mean : scale.means)
        out.put(bf16_format::encode(mean), level_bits);
    const unsigned plain = plain_bits_of(own);
    for (uint32_t next = 0; const float value : values) {
      const uint32_t place = *places++;
      if (kernels::magnitude_of(value) == 0)
        continue;
      const uint32_t gap = place - next;
      next = place + 1;
      const uint32_t code = scale.largeness_of(value) | (kernels::bits_of(value) >> 31U) << 1U;
      out.put_after_unary(gap >> plain, (gap & ((1U << plain) - 1)) | code << plain,
                          plain + code_bits);
    }
    stream = out;
    return true;
  }

  static bool take_chunk(bit_reader& in, const chunk& own, std::vector<entry>& band) {
    const bool is_full = in.take(1) != 0;
    const uint64_t count = is_full ? own.k : in.take(count_bits);
    if (count == 0 || (!is_full && count >= own.k))
      return count == 0;
    const float small = bf16_format::decode(static_cast<uint16_t>(in.take(level_bits)));
    const float large = bf16_format::decode(static_cast<uint16_t>(in.take(level_bits)));
    const std::array meanings{small, large, -small, -large};
    const unsigned plain = plain_bits_of(own);
    for (uint32_t taken = 0, next = 0; taken < count; ++taken) {
      const uint32_t high = in.take_unary(own.size());
      const uint32_t place = next + (high << plain | static_cast<uint32_t>(in.take(plain)));
      if (place >= own.size())
        return false;
      band.push_back({place / own.columns, static_cast<uint32_t>(own.index_of(place)),
                      meanings.at(in.take(code_bits))});
      next = place + 1;
    }
    return std::isfinite(small) && std::isfinite(large);
  }

  /// Chunks that lie side by side share their rows, and a sparse vector's indices must rise.
  static void append_by_rows(std::vector<entry>& band, uint32_t rows, sparse_vector& all) {
    std::vector<size_t> starts(rows);
    for (const auto& next : band)
      ++starts[next.row];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), all.indices.size());
    all.indices.resize(all.indices.size() + band.size());
    all.values.resize(all.indices.size());
    for (const auto& next : band) {
      const size_t at = starts[next.row]++;
      all.indices[at] = next.index;
      all.values[at] = next.value;
    }
    band.clear();
  }

  std::vector<chunk> chunks_;
  size_t size_ = 0;
  size_t usual_bytes_;
  size_t bytes_max_;
};

} // namespace

shared_codec make_sparseloco_codec(std::span<const slice> tensors, double density) {
  return std::make_shared<sparseloco_codec>(tensors, density);
}

} // namespace starling
