#include <algorithm>
#include <cfloat>
#include <functional>
#include <map>
#include <numeric>

#include <starling/kernels/float_bits.hpp>
#include <starling/kernels/sparse.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/test/kernels/support.hpp>

namespace starling::test::sparse_tests {
namespace {

using namespace kernels;

/// Random values, and all that tends to defeat a selection by sampling or by partitions.
std::map<std::string, floats> hard_inputs(size_t size) {
  const auto random = random_values(size, 0);
  const auto made = [&](const std::function<double(size_t i, double x)>& value_at) {
    floats values(size);
    for (size_t i = 0; i < size; ++i)
      values[i] = static_cast<float>(value_at(i, random[i]));
    return values;
  };
  return {
      {"random", random},
      {"equal", made([](size_t, double x) { return std::copysign(3, x); })},
      {"rising", made([](size_t i, double) { return static_cast<double>(i); })},
      {"falling", made([&](size_t i, double) { return static_cast<double>(size - i); })},
      {"zeros", made([](size_t, double x) { return 0 * x; })},
      {"0.5% not zero", made([](size_t, double x) { return x > 0.99 ? x : 0; })},
      {"2% not zero", made([](size_t, double x) { return x > 0.96 ? x : 0; })},
      {"few values", made([](size_t, double x) { return std::round(3 * x); })},
      {"subnormal", made([](size_t, double x) { return 1e-42 * x; })},
      {"huge", made([](size_t, double x) { return FLT_MAX * x; })},
      {"periodic", made([](size_t i, double x) { return i % 64 == 0 ? 1000 * x : x; })},
  };
}

sparse_vector entries_at(const floats& values, const std::vector<uint32_t>& indices) {
  sparse_vector entries{.size = values.size(), .indices = indices};
  for (const uint32_t index : indices)
    entries.values.push_back(values[index]);
  return entries;
}

sparse_vector plain_top_k(const floats& values, size_t k) {
  std::vector<uint32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](uint32_t index) { return values[index] == 0; });
  if (k < order.size()) {
    std::ranges::nth_element(order, order.begin() + static_cast<ptrdiff_t>(k), {},
                             [&](uint32_t i) { return std::pair(-std::abs(values[i]), i); });
    order.resize(k);
  }
  std::ranges::sort(order);
  return entries_at(values, order);
}

void check_top_k(device where, size_t size, const std::vector<size_t>& counts) {
  for (const auto& [name, values] : hard_inputs(size)) {
    const auto dense = on(where, values);
    for (const size_t k : counts) {
      CAPTURE(name, size, k);
      const auto expected = plain_top_k(values, k);
      for_each_variant(where, [&] { REQUIRE((top_k(dense, k) == expected)); });
    }
  }
}

void check_top_k(device where) {
  check_top_k(where, 0, {0, 1});
  for (const size_t size : odd_sizes) {
    if (size == odd_sizes.back())
      check_top_k(where, size, {size / 100});
    else
      check_top_k(where, size, {0, 1, size / 100, size / 2, size - 1, size, SIZE_MAX});
  }
  // So many candidates that threads share the choice among them too.
  const auto values = random_values(odd_sizes.back(), 1);
  const size_t k = values.size() - 20'000;
  CHECK((top_k(on(where, values), k) == plain_top_k(values, k)));
}

void check_non_finite_values(device where) {
  for (const size_t size : {size_t{1}, size_t{67}, odd_sizes.back()}) {
    auto values = random_values(size, 0);
    for (const size_t place : {size_t{0}, size / 2, size - 1}) {
      for (const float bad : {-infinity, not_a_number, std::bit_cast<float>(UINT32_MAX)}) {
        values[place] = bad;
        const auto dense = on(where, values);
        for (const size_t k : {0, 1, 100})
          for_each_variant(where, [&] { REQUIRE(!top_k(dense, k)); });
      }
      values[place] = 0;
    }
  }
  CHECK(!top_k(on(where, floats(1001, std::bit_cast<float>(UINT32_MAX))), 10));
}

void check_changes(device where) {
  CHECK((changes(on(where, {}), on(where, {}), 0) == sparse_vector{}));
  for (const size_t size : odd_sizes) {
    const auto values = random_values(size, 0);
    auto changed = values;
    std::vector<uint32_t> indices;
    for (uint32_t i = 0; i < size; ++i) {
      if (values[i] > 0.9F || i == size - 1) {
        changed[i] = std::nextafter(values[i], 2.0F);
        indices.push_back(i);
      }
    }
    const auto before = on(where, values);
    const auto after = on(where, changed);
    const auto expected = entries_at(changed, indices);
    for_each_variant(where, [&] {
      CAPTURE(size);
      REQUIRE((changes(before, after, indices.size()) == expected));
      REQUIRE((changes(before, after, SIZE_MAX) == expected));
      REQUIRE(!changes(before, after, indices.size() - 1));
      REQUIRE(!changes(before, after, 0));
      REQUIRE((changes(before, before, 0) == sparse_vector{.size = size}));
    });
  }
  const auto by_bits =
      changes(on(where, {not_a_number, 0.0F}), on(where, {not_a_number, -0.0F}), 2);
  CHECK(by_bits.value().indices == std::vector<uint32_t>{1});
}

void check_writes(device where) {
  const sparse_vector entries{.size = 5, .indices = {0, 3, 4}, .values = {1, -2, 3}};
  CHECK(fetched(to_dense(entries, where)) == floats{1, 0, 0, -2, 3});
  CHECK(to_dense({}, where).empty());
  auto target = on(where, floats(5, 9));
  assign(target, entries);
  CHECK(fetched(target) == floats{1, 9, 9, -2, 3});
  CHECK(add(target, 0.5F, entries));
  CHECK(add(target, 1, {.size = 5}));
  CHECK(fetched(target) == floats{1.5, 9, 9, -3, 4.5});
  clear(target, std::vector<uint32_t>{1, 4});
  CHECK(fetched(target) == floats{1.5, 0, 9, -3, 0});
  CHECK(fetched(plus(target, 2, entries).value()) == floats{3.5, 0, 9, -7, 6});
  CHECK(!plus(target, FLT_MAX / 2.5F, entries));
  CHECK(!add(target, FLT_MAX / 2.5F, entries));
}

void check_chunks(device where) {
  constexpr size_t row_size = 150;
  std::vector<chunk> chunks{{0, row_size, 64, 64, 128},       {64, row_size, 64, 64, 1},
                            {128, row_size, 64, 22, 44},      {64 * row_size, row_size, 3, 64, 192},
                            {67 * row_size, 1, 4096, 1, 512}, {67 * row_size + 4096, 1, 1, 1, 1}};
  for (size_t results = 0; auto& own : chunks)
    own.first_result = std::exchange(results, results + own.k);
  auto inputs = hard_inputs(67 * row_size + 4097);
  inputs["random"][70] = not_a_number;
  for (const auto& [name, values] : inputs) {
    chunk_tops expected;
    for (const auto& own : chunks) {
      std::vector<uint16_t> places(own.size());
      std::iota(places.begin(), places.end(), 0);
      std::ranges::stable_sort(places, std::greater{}, [&, &all = values](uint16_t place) {
        return magnitude_of(all[own.index_of(place)]);
      });
      places.resize(own.k);
      std::ranges::sort(places);
      for (const uint16_t place : places) {
        expected.places.push_back(place);
        expected.values.push_back(values[own.index_of(place)]);
      }
    }
    CAPTURE(name);
    for_each_variant(where, [&, dense = on(where, values)] {
      const auto tops = top_k_of_chunks(dense, chunks);
      REQUIRE(tops.places == expected.places);
      REQUIRE(bit_patterns(tops.values) == bit_patterns(expected.values));
    });
  }
}

} // namespace

TEST_CASE("the top k of each chunk match their definition") {
  check_chunks({});
}

TEST_CASE("top-k matches its definition on any input") {
  check_top_k({});
}

TEST_CASE("top-k is right even when its sample misleads it") {
  // Each call draws another sample, and about one in a thousand is far off.
  const auto values = random_values(4000, 0);
  const auto dense = tensor::of(values);
  const auto expected = plain_top_k(values, 400);
  for (int call = 0; call < 20'000; ++call)
    REQUIRE((top_k(dense, 400) == expected));
}

TEST_CASE("top-k leaves at most 1 - k/d of the squared norm") {
  constexpr size_t size = 1000;
  for (const auto& [name, values] : hard_inputs(size)) {
    for (const size_t k : {1, 10, 500, 1000}) {
      CAPTURE(name, k);
      auto rest = tensor::of(values);
      const double bound = std::sqrt(1 - static_cast<double>(k) / size) * norm(rest);
      clear(rest, top_k(rest, k).value().indices);
      CHECK(norm(rest) <= bound * (1 + 1e-12));
    }
  }
}

TEST_CASE("top-k refuses a value that is not finite, wherever it is") {
  check_non_finite_values({});
}

TEST_CASE("changes are the values with other bits, if they are few enough") {
  check_changes({});
}

TEST_CASE("sparse entries are assigned, added and cleared") {
  check_writes({});
}

TEST_CASE("a sparse sum has the values of the dense one") {
  const auto factors = random_values(7, 100);
  std::vector<sparse_vector> vectors(factors.size());
  std::vector<sparse_term> sparse;
  std::vector<term> dense;
  for (size_t i = 0; i < factors.size(); ++i) {
    vectors[i] = plain_top_k(random_values(1001, i), i == 2 ? 0 : 400);
    sparse.push_back({.factor = factors[i], .entries = &vectors[i]});
    dense.push_back({.factor = factors[i], .values = to_dense(vectors[i], {})});
    const auto sum = weighted_sum(sparse);
    CHECK(std::ranges::adjacent_find(sum.indices, std::greater_equal{}) == sum.indices.end());
    CHECK((fetched(to_dense(sum, {})) == fetched(weighted_sum(dense))));
  }
}

TEST_CASE("the sparse CUDA kernels match the definitions", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  check_top_k(gpu);
  check_non_finite_values(gpu);
  check_changes(gpu);
  check_writes(gpu);
  check_chunks(gpu);
}

} // namespace starling::test::sparse_tests
