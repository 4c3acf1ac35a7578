#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include <starling/kernels/memory_pool.hpp>
#include <starling/kernels/row_math.hpp>
#include <starling/test/kernels/support.hpp>

namespace starling::test::rows_tests {
namespace {

using namespace kernels;

constexpr float largest = std::numeric_limits<float>::max();

struct shape {
  int count;
  size_t length;
};

// Around each vector width, a tile, a span, a run that is sorted in registers, and the limit.
constexpr std::array<shape, 12> odd_shapes{{{1, 1},
                                            {2, 7},
                                            {3, 33'001},
                                            {4, 3},
                                            {7, 127},
                                            {15, 128},
                                            {16, 129},
                                            {17, 1001},
                                            {33, 17},
                                            {48, 257},
                                            {101, 15},
                                            {rows_max, 2}}};

/// Random rows, beside the plain definition of each operation.
struct trial {
  /// With `levels`, the values are rounded to so few that ties abound.
  explicit trial(shape size, float levels = 0) {
    for (int row = 0; row < size.count; ++row) {
      values.push_back(random_values(size.length, row));
      if (levels > 0)
        for (float& value : values.back())
          value = std::round(value * levels);
    }
  }

  row_set rows(device where) const {
    std::vector<tensor> all(values.size());
    std::ranges::transform(values, all.begin(), [&](const floats& row) { return on(where, row); });
    return row_set(all);
  }

  template <class Reduce>
  doubles by_column(Reduce reduce) const {
    doubles results(values[0].size());
    doubles column(values.size());
    for (size_t i = 0; i < results.size(); ++i) {
      std::ranges::transform(values, column.begin(), [&](const floats& row) { return row[i]; });
      results[i] = reduce(column);
    }
    return results;
  }

  doubles distances_to(const floats& point) const {
    doubles sums(values.size());
    for (size_t row = 0; row < values.size(); ++row)
      for (size_t i = 0; i < point.size(); ++i)
        sums[row] += (double{values[row][i]} - point[i]) * (double{values[row][i]} - point[i]);
    return sums;
  }

  std::vector<floats> values;
};

double mean(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double plain_ranks(doubles column, rank_range ranks) {
  std::ranges::sort(column);
  return mean(std::span(column).subspan(ranks.first, ranks.last - ranks.first + 1));
}

double plain_nearest(doubles column, rank_range ranks, int kept) {
  const double center = plain_ranks(column, ranks);
  std::ranges::stable_sort(column, {}, [&](double value) { return std::abs(value - center); });
  return mean(std::span(column).first(kept));
}

double plain_deviation(const doubles& column) {
  const double center = mean(column);
  double squares = 0;
  for (const double value : column)
    squares += (value - center) * (value - center);
  return std::sqrt(squares / std::max(1.0, static_cast<double>(column.size()) - 1));
}

void check_columns(const trial& given, device where) {
  const auto rows = given.rows(where);
  const int n = rows.count();
  const rank_range middle{(n - 1) / 2, n / 2};
  for (const auto ranks : {middle, {0, 0}, {n - 1, n - 1}, {n / 4, n - 1 - n / 4}})
    require_near(fetched(mean_of_ranks(rows, ranks)),
                 given.by_column([&](const doubles& all) { return plain_ranks(all, ranks); }));
  for (const int kept : {1, n - n / 3, n})
    require_near(
        fetched(mean_of_nearest(rows, middle, kept)),
        given.by_column([&](const doubles& all) { return plain_nearest(all, middle, kept); }));
  require_near(fetched(mean_of_rows(rows)), given.by_column(mean));
  require_near(fetched(deviation_of(rows)), given.by_column(plain_deviation));
}

void check_distances(const trial& given, device where) {
  const auto rows = given.rows(where);
  for (const auto& [sums, error] : {std::pair{precision::full, 1e-12}, {precision::single, 1e-6}}) {
    const auto all = squared_distances(rows, sums);
    for (size_t row = 0; row < given.values.size(); ++row)
      require_near(all.at(row), given.distances_to(given.values[row]), 0, error);
  }
  const auto point = random_values(rows.length(), 9999);
  require_near(squared_distances_to(rows, on(where, point)), given.distances_to(point), 0, 1e-12);
  require_near(squared_distances_to(rows, mix{}), given.distances_to(floats(point.size())), 0,
               1e-12);
}

void check_definitions(device where, int compared_rows_max = rows_max) {
  for (const auto size : odd_shapes) {
    INFO(size.count << " rows of " << size.length);
    check_columns(trial(size), where);
    check_columns(trial(size, 3), where);
    if (size.count <= compared_rows_max)
      check_distances(trial(size), where);
  }
}

/// Each row plus half of the next, but the last as it is.
std::vector<mix> overlapping_mixes(int count) {
  std::vector<mix> mixes(count, {{count - 1, 1}});
  for (int row = 0; row + 1 < count; ++row)
    mixes[row] = {{row, 1}, {row + 1, 0.5}};
  return mixes;
}

/// The bits of every operation on columns, so that the sign of a zero counts.
std::vector<uint32_t> column_bits(const row_set& rows) {
  const int n = rows.count();
  std::vector<uint32_t> bits;
  for (const auto& result :
       {mean_of_ranks(rows, {n / 2, n / 2}), mean_of_ranks(rows, {1, n - 2}),
        mean_of_nearest(rows, {(n - 1) / 2, n / 2}, n - 2), deviation_of(rows)})
    for (const float value : fetched(result))
      bits.push_back(std::bit_cast<uint32_t>(value));
  return bits;
}

void check_mixes(device where) {
  trial given({19, 301});
  const auto mixed = given.rows(where).mixed(overlapping_mixes(19)).scaled(doubles(19, 2));
  for (size_t row = 0; row < 19; ++row)
    for (size_t i = 0; i < 301; ++i)
      given.values[row][i] = 2 * given.values[row][i] + (row < 18 ? given.values[row + 1][i] : 0);
  CHECK((column_bits(mixed) == column_bits(given.rows(where))));
  CHECK((squared_distances(mixed) == squared_distances(given.rows(where))));
}

void check_huge_values(device where) {
  const row_set rows(std::array{on(where, {largest, 1}), on(where, {largest, 2}),
                                on(where, {largest, -largest}), on(where, {largest, largest})});
  CHECK(fetched(mean_of_ranks(rows, {1, 2})) == floats{largest, 1.5});
  CHECK(fetched(mean_of_nearest(rows, {1, 2}, 2)) == floats{largest, 1.5});
  CHECK(fetched(sum_of(rows, even_mix(std::array{0, 1, 2})))[0] == largest);
  CHECK(fetched(sum_of(rows, {{0, 1}, {1, 1}, {2, 0}})) == floats{largest, 3});
  CHECK(is_near(fetched(sum_of(rows, {{0, 1e-50}}))[0], 1e-50 * largest, 0));
  const auto distances = squared_distances(rows);
  CHECK(distances[0][1] == 1);
  CHECK(is_near(squared_distances(row_set(std::array{on(where, {0}), on(where, {1e-30F})}))[0][1],
                1e-60, 0));
  CHECK(is_near(distances[2][3], 4.0 * largest * largest));
}

void check_scratch(device where) {
  constexpr size_t length = 200'000;
  const auto rows = trial({24, length}).rows(where).mixed(overlapping_mixes(24));
  const size_t bytes = bytes_borrowed_by([&] {
    squared_distances(rows);
    mean_of_nearest(rows, {12, 12}, 20);
  });
  CHECK(bytes >= length * sizeof(float));
  CHECK(bytes < 4 * length * sizeof(float));
}

} // namespace

TEST_CASE("operations across rows match their definitions at odd sizes") {
  for_each_instruction_set([] { check_definitions({}); });
}

TEST_CASE("every rank is found, whatever the number of rows") {
  for (int count = 1; count <= 70; ++count) {
    trial given({count, 40});
    const auto rows = given.rows({});
    for (int rank = 0; rank < count; ++rank)
      require_near(fetched(mean_of_ranks(rows, {rank, rank})),
                   given.by_column([&](doubles& column) {
                     std::ranges::nth_element(column, column.begin() + rank);
                     return column[rank];
                   }),
                   0, 0);
  }
}

TEST_CASE("mixed rows act as their values would") {
  for_each_instruction_set([] { check_mixes({}); });
}

TEST_CASE("huge values neither overflow nor spoil the rest") {
  for_each_instruction_set([] { check_huge_values({}); });
}

TEST_CASE("mixed rows are never held in full") {
  check_scratch({});
}

TEST_CASE("across rows too, neither the instruction set nor the threads change a bit") {
  for (const float levels : {0.0F, 1.0F}) {
    const auto rows = trial({18, 240'001}, levels).rows({}).mixed(overlapping_mixes(18));
    const auto best_columns = column_bits(rows);
    const auto best_distances = squared_distances(rows);
    int threads = 0;
    for_each_instruction_set([&] {
      omp_set_num_threads(++threads);
      CHECK((column_bits(rows) == best_columns));
      CHECK((squared_distances(rows) == best_distances));
    });
  }
}

TEST_CASE("the CUDA kernels across rows match the definitions, and the CPU's bits", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  check_definitions(gpu, rows_max - 1);
  check_mixes(gpu);
  check_huge_values(gpu);
  check_scratch(gpu);
  const trial given({18, 240'001});
  const auto mixes = overlapping_mixes(18);
  CHECK((column_bits(given.rows(gpu).mixed(mixes)) == column_bits(given.rows({}).mixed(mixes))));
}

// A block of threads for each of half a million pairs would take the mock minutes.
TEST_CASE("on a GPU the distances between the most rows match too", "[cuda][hardware]") {
  if (has_gpu())
    check_distances(trial(odd_shapes.back()), {.gpu = 0});
}

} // namespace starling::test::rows_tests
