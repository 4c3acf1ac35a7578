#include <algorithm>
#include <array>
#include <cfloat>
#include <limits>
#include <utility>

#include <starling/kernels/cpu/rows.hpp>
#include <starling/kernels/cpu/targets.hpp>
#include <starling/kernels/cpu/tile.hpp>
#include <starling/kernels/sorting_network.hpp>

// Highway compiles this file once for each instruction set, as it does backend.cpp.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "starling/kernels/cpu/rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace starling::kernels::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> floats;
constexpr hn::ScalableTag<double> doubles;
constexpr size_t float_lanes = hn::MaxLanes(floats);
constexpr size_t double_lanes = hn::MaxLanes(doubles);

struct wide_lanes {
  using vector = hn::Vec<decltype(doubles)>;
  using narrow = hn::Rebind<float, decltype(doubles)>;

  static HWY_INLINE vector all(double value) { return hn::Set(doubles, value); }
  static HWY_INLINE vector load(const float* from) {
    return hn::PromoteTo(doubles, hn::LoadU(narrow{}, from));
  }
  static HWY_INLINE void store(float* to, vector value) {
    hn::StoreU(hn::DemoteTo(narrow{}, value), narrow{}, to);
  }
  static HWY_INLINE vector sqrt(vector value) { return hn::Sqrt(value); }
  static HWY_INLINE vector abs(vector value) { return hn::Abs(value); }
  static HWY_INLINE vector min(vector a, vector b) { return hn::Min(a, b); }
  static HWY_INLINE vector max(vector a, vector b) { return hn::Max(a, b); }
  static HWY_INLINE vector pick(hn::Mask<decltype(doubles)> which, vector yes, vector no) {
    return hn::IfThenElse(which, yes, no);
  }
};

#undef STARLING_ELEMENT
#define STARLING_ELEMENT HWY_INLINE
#include <starling/kernels/column_math.hpp>

HWY_INLINE void copy_tile_row(const float* from, float* to) {
  for (size_t i = 0; i < tile_width; i += float_lanes)
    hn::StoreU(hn::LoadU(floats, from + i), floats, to + i);
}

HWY_INLINE void widen(const float* from, double* to) {
  for (size_t i = 0; i < tile_width; i += double_lanes)
    hn::Store(wide_lanes::load(from + i), doubles, to + i);
}

/// Works out the values of the rows, a tile at a time.
class row_reader {
public:
  explicit row_reader(const row_operands& given)
      : given_(&given), is_mixed_(given.sources.size()), widened_(given.sources.size()) {
    for (const auto& row : *given.rows) {
      originals_.push_back(std::ranges::find(*given.rows, row) - given.rows->begin());
      if (!is_plain(row))
        for (const auto& part : row)
          is_mixed_[part.row] = true;
    }
  }

  /// From the column `first` on. Those past the end of the rows are zeros.
  void read(size_t first, const tile<float>& out) {
    for (size_t source = 0; source < is_mixed_.size(); ++source)
      if (is_mixed_[source])
        widen(values_of(source, first), widened_[source]);
    for (size_t index = 0; index < originals_.size(); ++index) {
      const auto& row = (*given_->rows)[index];
      if (is_plain(row))
        copy_tile_row(values_of(row[0].row, first), out[index]);
      else if (originals_[index] < index)
        copy_tile_row(out[originals_[index]], out[index]);
      else
        add_up(row, out[index]);
    }
  }

private:
  static bool is_plain(const mix& row) { return row.size() == 1 && row[0].factor == 1; }

  /// A whole tile's width of them, valid until the next call.
  const float* values_of(size_t source, size_t first) {
    const float* values = given_->sources[source] + first;
    const size_t left = given_->length - first;
    // The processor does not look far enough ahead in so many rows at once.
    if (left >= 2 * tile_width)
      for (size_t i = 0; i < tile_width; i += cache_line_bytes / sizeof(float))
        __builtin_prefetch(values + tile_width + i);
    if (left >= tile_width)
      return values;
    std::copy_n(values, left, padded_.begin());
    return padded_.data();
  }

  void add_up(const mix& row, float* out) const {
    // Enough separate sums to hide the latency of an addition.
    constexpr size_t chains = 8;
    for (size_t i = 0; i < tile_width; i += chains * double_lanes) {
      std::array<wide_lanes::vector, chains> sums;
      for (auto& sum : sums)
        sum = hn::Zero(doubles);
      for (const auto& part : row) {
        const auto factor = hn::Set(doubles, part.factor);
        const double* values = widened_[part.row] + i;
        for (size_t chain = 0; chain < chains; ++chain)
          sums[chain] = sums[chain] + factor * hn::Load(doubles, values + chain * double_lanes);
      }
      for (size_t chain = 0; chain < chains; ++chain)
        wide_lanes::store(out + i + chain * double_lanes, saturated(wide_lanes{}, sums[chain]));
    }
  }

  const row_operands* given_;
  std::vector<bool> is_mixed_; ///< By source.
  /// For each row, the first with the same mix. Rows that are close often have the same neighbours.
  std::vector<size_t> originals_;
  tile<double> widened_;
  std::array<float, tile_width> padded_{};
};

/// So many rows are sorted in registers, before such runs are merged in the cache.
constexpr int run_length = 16;

constexpr auto run_network = [] {
  std::array<row_pair, 63> pairs{};
  size_t count = 0;
  for_each_exchange(run_length, 1, [&](row_pair pair) { pairs.at(count++) = pair; });
  return pairs;
}();

using float_vector = hn::Vec<decltype(floats)>;

HWY_INLINE void put_in_order(float_vector& low, float_vector& high) {
  const auto least = hn::Min(low, high);
  high = hn::Max(low, high);
  low = least;
}

template <size_t... Step>
HWY_INLINE void sort_run(const float* from, float* to, std::index_sequence<Step...>) {
  std::array<float_vector, run_length> run;
  for (size_t row = 0; row < run_length; ++row)
    run[row] = hn::Load(floats, from + row * tile<float>::stride);
  (put_in_order(run[run_network[Step].first], run[run_network[Step].second]), ...);
  for (size_t row = 0; row < run_length; ++row)
    hn::Store(run[row], floats, to + row * tile<float>::stride);
}

/// A tile of the rows, and the same with each column sorted.
class sortable_tile {
public:
  explicit sortable_tile(int count)
      : count_(count),
        padded_count_(hwy::RoundUpTo(count, run_length)),
        by_row_(padded_count_),
        by_rank_(padded_count_) {
    for (size_t row = count; row < padded_count_; ++row)
      std::fill_n(by_row_[row], tile_width, std::numeric_limits<float>::infinity());
  }

  const tile<float>& by_row() const { return by_row_; }

  column column_at(size_t i) const {
    return {by_row_[0] + i, by_rank_[0] + i, tile<float>::stride, count_};
  }

  void sort(const std::vector<row_pair>& merges) const {
    for (size_t row = 0; row < padded_count_; row += run_length)
      for (size_t i = 0; i < tile_width; i += float_lanes)
        sort_run(by_row_[row] + i, by_rank_[row] + i,
                 std::make_index_sequence<run_network.size()>{});
    for (const auto [first, second] : merges)
      exchange(by_rank_[first], by_rank_[second]);
  }

private:
  static void exchange(float* lows, float* highs) {
    for (size_t i = 0; i < tile_width; i += float_lanes) {
      auto low = hn::Load(floats, lows + i);
      auto high = hn::Load(floats, highs + i);
      put_in_order(low, high);
      hn::Store(low, floats, lows + i);
      hn::Store(high, floats, highs + i);
    }
  }

  int count_;
  size_t padded_count_;
  tile<float> by_row_;
  tile<float> by_rank_;
};

struct span_reducer {
  const row_operands* given;
  size_t begin;
  size_t end;
  float* out;

  template <class Operation>
  HWY_NOINLINE void operator()(const Operation op) const {
    const auto count = static_cast<int>(given->rows->size());
    const auto merges = sorting_network(Operation::sorts ? count : 0, run_length);
    row_reader reader(*given);
    const sortable_tile values(count);
    std::array<float, tile_width> results;
    for (size_t first = begin; first < end; first += tile_width) {
      reader.read(first, values.by_row());
      if (Operation::sorts)
        values.sort(merges);
      for (size_t i = 0; i < tile_width; i += double_lanes)
        wide_lanes::store(&results[i], reduce(wide_lanes{}, op, values.column_at(i)));
      std::copy_n(results.begin(), std::min(tile_width, end - first), out + first);
    }
  }
};

void reduce_span(const column_operation& work, const row_operands& given, size_t begin, size_t end,
                 float* out) { // NOLINT(readability-non-const-parameter): the reducer writes it.
  std::visit(span_reducer{.given = &given, .begin = begin, .end = end, .out = out}, work);
}

struct narrow_lanes {
  static HWY_INLINE float_vector load(const float* from) { return hn::Load(floats, from); }
};

/// The sum of the lanes, by adding the upper half to the lower until one is left.
template <class Tag>
HWY_INLINE auto folded(Tag /*tag*/, hn::Vec<Tag> values) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(Tag{}) > 1) {
    const hn::Half<Tag> half;
    return folded(half, hn::LowerHalf(half, values) + hn::UpperHalf(half, values));
  }
#endif
  return hn::GetLane(values);
}

/// Over one tile, in the type of `tag`.
template <class Lanes, class Tag>
HWY_INLINE auto squared_distance(Tag tag, const float* a, const float* b) {
  // A fixed number of partial sums keeps the order of additions the same for any vector width.
  constexpr size_t width = 16;
  constexpr size_t lanes = hn::MaxLanes(Tag{});
  std::array<hn::Vec<Tag>, width / lanes> sums;
  for (auto& sum : sums)
    sum = hn::Zero(tag);
#pragma GCC unroll 2 // Unrolled further, GCC runs out of registers.
  for (size_t i = 0; i < tile_width; i += width) {
    for (size_t chain = 0; chain < sums.size(); ++chain) {
      const size_t place = i + chain * lanes;
      const auto gap = Lanes::load(a + place) - Lanes::load(b + place);
      sums[chain] = sums[chain] + gap * gap;
    }
  }
  // Folding them in halves is also the same for any width: first whole vectors, then lanes.
  for (size_t half = sums.size() / 2; half > 0; half /= 2)
    for (size_t chain = 0; chain < half; ++chain)
      sums[chain] = sums[chain] + sums[chain + half];
  return folded(tag, sums[0]);
}

HWY_INLINE double squared_distance(const float* a, const float* b, precision wanted) {
  if (wanted == precision::single) {
    // Outside this range, squares may have underflowed or overflowed.
    const float sum = squared_distance<narrow_lanes>(floats, a, b);
    if (sum > 1e-30F && sum <= FLT_MAX)
      return sum;
  }
  return squared_distance<wide_lanes>(doubles, a, b);
}

std::vector<double> distances_in_span(const row_operands& given, const std::vector<row_pair>& pairs,
                                      precision wanted, size_t begin, size_t end) {
  row_reader reader(given);
  const tile<float> values(given.rows->size());
  std::vector<double> sums(pairs.size());
  for (size_t first = begin; first < end; first += tile_width) {
    reader.read(first, values);
    for (size_t index = 0; const auto [a, b] : pairs)
      sums[index++] += squared_distance(values[a], values[b], wanted);
  }
  return sums;
}

} // namespace
} // namespace starling::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace starling::kernels::cpu {
namespace {

HWY_EXPORT(reduce_span);
HWY_EXPORT(distances_in_span);

/// The columns that a thread takes on at once.
constexpr size_t span_width_min = 1U << 15U;
/// Below this, waking other threads costs more than they save, and takes cores from the trainers.
constexpr size_t threaded_values_min = 1U << 22U;

/// Calls `work(begin, end)` for the columns of each span.
template <class Work>
void for_each_span(const row_operands& given, size_t width, Work work) {
#pragma omp parallel for schedule(dynamic) if (given.length * given.sources.size() >= \
                                                   threaded_values_min)
  for (size_t begin = 0; begin < given.length; begin += width)
    work(begin, std::min(begin + width, given.length));
}

} // namespace

void reduce_columns(const row_operands& given, const column_operation& work, float* out) {
  for_each_span(given, span_width_min, [&](size_t begin, size_t end) {
    HWY_DYNAMIC_DISPATCH(reduce_span)(work, given, begin, end, out);
  });
}

std::vector<double> squared_distances(const row_operands& given, const std::vector<row_pair>& pairs,
                                      precision wanted) {
  // With many pairs the spans widen, so that their sums take no more room than two rows.
  const size_t width = std::max(span_width_min, hwy::RoundUpTo(pairs.size(), tile_width));
  std::vector<std::vector<double>> spans(hwy::DivCeil(given.length, width));
  for_each_span(given, width, [&](size_t begin, size_t end) {
    spans[begin / width] =
        HWY_DYNAMIC_DISPATCH(distances_in_span)(given, pairs, wanted, begin, end);
  });
  std::vector<double> totals(pairs.size());
  for (const auto& sums : spans)
    std::ranges::transform(totals, sums, totals.begin(), std::plus{});
  return totals;
}

} // namespace starling::kernels::cpu
#endif
