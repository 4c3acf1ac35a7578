#include <algorithm>
#include <cfloat>

#include <starling/kernels/sketch.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/test/kernels/support.hpp>

namespace starling::test::sketch_tests {
namespace {

using namespace kernels;

/// Each size with five rows, and each number of rows.
std::vector<sketch_shape> shapes() {
  std::vector<sketch_shape> all{{.size = 0, .rows = 2, .columns = 3}, {.size = 300}};
  for (const size_t size : odd_sizes)
    all.push_back({.size = size, .rows = 5, .columns = 1000, .seed = size});
  for (int rows = 1; rows <= sketch_shape::rows_max; ++rows)
    all.push_back({.size = 777, .rows = rows, .columns = 37, .seed = UINT64_MAX});
  return all;
}

floats plain_sketch(const floats& values, const sketch_shape& shape) {
  floats table(shape.cells());
  for (int row = 0; row < shape.rows; ++row) {
    for (size_t i = 0; i < shape.size; ++i) {
      const auto [column, is_negated] = cell_of(shape, row, i);
      table[row * shape.columns + column] += is_negated ? -values[i] : values[i];
    }
  }
  return table;
}

template <class Number>
Number lower_median(std::vector<Number>& values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

floats plain_estimates(const floats& table, const sketch_shape& shape) {
  floats medians(shape.size);
  floats votes(shape.rows);
  for (size_t i = 0; i < shape.size; ++i) {
    for (int row = 0; row < shape.rows; ++row) {
      const auto [column, is_negated] = cell_of(shape, row, i);
      votes[row] = (is_negated ? -1.0F : 1.0F) * table[row * shape.columns + column];
    }
    medians[i] = lower_median(votes);
  }
  return medians;
}

double plain_norm_estimate(const floats& table, const sketch_shape& shape) {
  doubles squares(shape.rows);
  for (size_t cell = 0; cell < table.size(); ++cell)
    squares[cell / shape.columns] += double{table[cell]} * table[cell];
  return std::sqrt(lower_median(squares));
}

void check_tables(device where) {
  for (const auto& shape : shapes()) {
    CAPTURE(shape.size, shape.rows);
    const auto values = random_values(shape.size, 0);
    const auto dense = on(where, values);
    const auto table = fetched(sketch(dense, shape));
    const double tolerance = where.is_cuda() ? 1e-3 : 0;
    require_near(table, plain_sketch(values, shape), tolerance, 0);
    for_each_variant(where, [&] {
      REQUIRE((bit_patterns(fetched(sketch(dense, shape))) == bit_patterns(table)));
    });
  }
  const sketch_shape one_value{.size = 1, .rows = 3, .columns = 2};
  for (const float value : {0.0F, FLT_TRUE_MIN, -FLT_MAX})
    CHECK(fetched(sketch(on(where, {value}), one_value)) == plain_sketch({value}, one_value));
}

void check_estimates(device where) {
  for (const auto& shape : shapes()) {
    CAPTURE(shape.size, shape.rows);
    // With many zeros, whose signs make ties that only bits tell apart.
    auto cells = random_values(shape.cells(), 1);
    std::ranges::replace_if(cells, [](float cell) { return std::abs(cell) < 0.3F; }, 0);
    const auto medians = fetched(estimates(tensor::of(cells), shape));
    REQUIRE((medians == plain_estimates(cells, shape)));
    const auto table = on(where, cells);
    for_each_variant(where, [&] {
      REQUIRE((bit_patterns(fetched(estimates(table, shape))) == bit_patterns(medians)));
      REQUIRE(is_near(norm_estimate(table, shape), plain_norm_estimate(cells, shape), 0, 1e-12));
    });
  }
}

void check_linearity(device where) {
  const sketch_shape shape{.size = 5000, .rows = 5, .columns = 100, .seed = 7};
  const auto mixed = [](const tensor& a, const tensor& b) {
    return weighted_sum(std::array{term{0.3F, a}, term{-2, b}});
  };
  const auto x = on(where, random_values(shape.size, 0));
  const auto y = on(where, random_values(shape.size, 1));
  require_near(fetched(sketch(mixed(x, y), shape)),
               fetched(mixed(sketch(x, shape), sketch(y, shape))), 1e-4);
}

} // namespace

TEST_CASE("the sketch's hash is fixed, since all nodes must agree on it") {
  const sketch_shape shape{.rows = 5, .columns = 500'000, .seed = 42};
  const auto cell = [&](int row, uint64_t index) {
    const auto [column, is_negated] = cell_of(shape, row, index);
    return std::pair(column, is_negated);
  };
  CHECK(cell(0, 0) == std::pair(370'782U, true));
  CHECK(cell(1, 7) == std::pair(96'395U, false));
  CHECK(cell(4, UINT32_MAX) == std::pair(90'957U, false));
}

TEST_CASE("a sketch matches its definition, with the same bits everywhere") {
  check_tables({});
}

TEST_CASE("estimates are medians over the rows, with the same bits everywhere") {
  check_estimates({});
}

TEST_CASE("a sketch is linear") {
  check_linearity({});
}

TEST_CASE("large values are recovered from a sketch") {
  const sketch_shape shape{.size = 50'000, .rows = 5, .columns = 1000, .seed = 1};
  auto values = tensor::of(random_values(shape.size, 0));
  const sparse_vector planted{
      .size = shape.size, .indices = {3, 999, 49'999}, .values = {90, -80, 70}};
  assign(values, planted);
  const auto table = sketch(values, shape);
  CHECK(top_k(estimates(table, shape), 3).value().indices == planted.indices);
  CHECK(is_near(norm_estimate(table, shape), norm(values), 0, 0.05));
}

TEST_CASE("the sketch of sparse entries is that of the dense vector, less its zeros") {
  const sketch_shape shape{.size = 5000, .rows = 4, .columns = 300, .seed = 2};
  const auto entries = top_k(tensor::of(random_values(shape.size, 0)), 200).value();
  CHECK((sketch(entries, shape) == top_k(sketch(to_dense(entries, {}), shape), SIZE_MAX)));
}

TEST_CASE("given cells take the place of the hash") {
  const sketch_shape shape{
      .size = 3,
      .rows = 2,
      .columns = 2,
      .given_cells = {{0, false}, {1, true}, {0, true}, {1, false}, {1, false}, {1, true}}};
  const auto table = sketch(tensor::of(floats{1, 2, 3}), shape);
  CHECK(fetched(table) == floats{-2, -2, 0, 0});
  CHECK(fetched(estimates(table, shape)) == floats{-2, 0, 0});
  const sparse_vector entries{.size = 3, .indices = {0, 1, 2}, .values = {1, 2, 3}};
  CHECK(sketch(entries, shape).indices == std::vector<uint32_t>{0, 1});
}

TEST_CASE("the CUDA sketch matches the definitions, and its estimates the CPU's bits", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  check_tables(gpu);
  check_estimates(gpu);
  check_linearity(gpu);
}

} // namespace starling::test::sketch_tests
