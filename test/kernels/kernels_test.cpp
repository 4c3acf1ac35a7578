#include <array>
#include <bit>
#include <limits>
#include <vector>

#include <starling/kernels/memory_pool.hpp>
#include <starling/kernels/update.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/test/kernels/support.hpp>

namespace starling::test::kernels_tests {
namespace {

using namespace kernels;

/// An update rule, beside its plain definition for one element.
struct rule {
  const char* name;
  std::optional<tensor> (*kernel)(const update&, tensor& first, tensor& second);
  double (*reference)(double theta, double g, double lr, double decay, double& first,
                      double& second);
};

constexpr float scale = 0.25F;
constexpr float clip = 0.5F;

constexpr std::array<rule, 5> rules{{
    {"sgd",
     [](const update& step, tensor& b, tensor&) { return sgd_step(step, sgd_parameters{}, b); },
     [](double theta, double g, double lr, double decay, double&, double&) {
       return theta - lr * scale * (g + decay * theta);
     }},
    {"momentum",
     [](const update& step, tensor& b, tensor&) { return sgd_step(step, {0.9, 0.3}, b); },
     [](double theta, double g, double lr, double decay, double& b, double&) {
       b = 0.9 * b + 0.7 * scale * (g + decay * theta);
       return theta - lr * b;
     }},
    {"nesterov",
     [](const update& step, tensor& b, tensor&) { return sgd_step(step, {0.9, 0, true}, b); },
     [](double theta, double g, double lr, double decay, double& b, double&) {
       const double d = scale * (g + decay * theta);
       b = 0.9 * b + d;
       return theta - lr * (d + 0.9 * b);
     }},
    {"adamw",
     [](const update& step, tensor& u, tensor& v) {
       return adamw_step(step, {0.9, 0.999, 1e-3, 700}, u, v);
     },
     [](double theta, double g, double lr, double decay, double& u, double& v) {
       u = 0.9 * u + 0.1 * scale * g;
       v = 0.999 * v + 0.001 * g * g;
       return theta * (1 - lr * scale * decay) -
              lr * u / (1 - std::pow(0.9, 700)) /
                  (std::sqrt(v / (1 - std::pow(0.999, 700))) + 1e-3);
     }},
    {"blend", [](const update& step, tensor& change, tensor&) { return blend_step(step, change); },
     [](double theta, double g, double lr, double decay, double& change, double&) {
       change = (1 - scale) * change - lr * scale * (g + decay * theta);
       return theta + change;
     }},
}};

/// Random operands in three segments, the middle one inactive.
struct trial {
  explicit trial(size_t size)
      : theta(random_values(size, 0)),
        gradient(random_values(size, 1)),
        first(random_values(size, 2)),
        second(random_values(size, 3, 0.01)),
        segments{{.size = size / 3, .lr_factor = 2, .weight_decay = 0.1F},
                 {.size = size / 5, .weight_decay = 0.1F, .active = false},
                 {.size = size - size / 3 - size / 5}} {}

  /// The new parameters and then the new state, or nothing after an overflow.
  std::optional<floats> run(const rule& tested, device where) const {
    const update step{on(where, theta), on(where, gradient), segments, 0.05, clip, scale};
    auto u = on(where, first);
    auto v = on(where, second);
    const auto next = tested.kernel(step, u, v);
    REQUIRE((fetched(step.theta) == theta));
    if (!next)
      return std::nullopt;
    auto all = fetched(*next);
    for (const auto& state : {fetched(u), fetched(v)})
      all.insert(all.end(), state.begin(), state.end());
    return all;
  }

  doubles expected(const rule& tested) const {
    doubles all;
    for (const auto* values : {&theta, &first, &second})
      all.insert(all.end(), values->begin(), values->end());
    size_t i = 0;
    for (const auto& part : segments)
      for (const size_t end = i + part.size; i < end; ++i)
        if (part.active)
          all[i] =
              tested.reference(theta[i], clip * gradient[i], 0.05 * part.lr_factor,
                               part.weight_decay, all[theta.size() + i], all[2 * theta.size() + i]);
    return all;
  }

  floats theta;
  floats gradient;
  floats first;
  floats second;
  std::vector<segment> segments;
};

void check_updates(device where) {
  for (const size_t size : odd_sizes) {
    const trial operands(size);
    for (const auto& tested : rules) {
      INFO(tested.name << " at size " << size);
      require_near(operands.run(tested, where).value_or(floats{}), operands.expected(tested));
    }
  }
}

void check_non_finite_values(device where) {
  for (const size_t size : odd_sizes) {
    trial operands(size);
    CHECK(all_finite(on(where, operands.gradient)));
    for (const float bad : {not_a_number, infinity, -infinity}) {
      for (const size_t place : {size_t{0}, size * 3 / 4, size - 1}) {
        INFO(bad << " at " << place << " of " << size);
        const float good = std::exchange(operands.gradient[place], bad);
        CHECK(!all_finite(on(where, operands.gradient)));
        for (const auto& tested : std::span(rules).first(size < 2000 ? rules.size() : 1))
          CHECK(!operands.run(tested, where));
        operands.gradient[place] = good;
      }
    }
  }
  using limits = std::numeric_limits<float>;
  CHECK(all_finite(on(where, {limits::max(), limits::lowest(), limits::denorm_min(), -0.0F})));
  CHECK(all_finite(on(where, {})));
  trial huge(20);
  huge.gradient.back() = 1e30F; // Finite, but AdamW's square of it is not.
  CHECK(!huge.run(rules[3], where));
}

void check_meetings(device where) {
  for (const size_t size : odd_sizes) {
    const auto own = random_values(size, 1);
    const auto theirs = random_values(size, 2);
    doubles middle(size);
    doubles change(size);
    for (size_t i = 0; i < size; ++i) {
      middle[i] = (double{own[i]} + theirs[i]) / 2;
      change[i] = middle[i] - theirs[i];
    }
    const auto met = meet_half_way(on(where, own), on(where, theirs));
    require_near(fetched(met.middle), middle);
    require_near(fetched(met.their_change), change);
  }
  CHECK(fetched(meet_half_way(on(where, {3e38F}), on(where, {-3e38F})).middle) == floats{0});
}

void check_sums_and_norms(device where) {
  for (const size_t size : odd_sizes) {
    std::vector<term> terms;
    doubles expected(size);
    for (uint64_t row = 0; row < (size < 2000 ? 17 : 2); ++row) {
      INFO(row + 1 << " rows of " << size);
      const auto values = random_values(size, row);
      terms.push_back({.factor = 0.1F * static_cast<float>(row + 1), .values = on(where, values)});
      double square_sum = 0;
      for (size_t i = 0; i < size; ++i) {
        expected[i] += double{terms.back().factor} * values[i];
        square_sum += double{values[i]} * values[i];
      }
      require_near(fetched(weighted_sum(terms)), expected, 1e-5);
      CHECK(is_near(norm(terms.back().values), std::sqrt(square_sum), 0, 1e-12));
    }
  }
  CHECK(is_near(norm(on(where, {3e38F, 0, 3e38F})), std::sqrt(2.0) * 3e38));
  CHECK(is_near(clip_factor(on(where, {3, 4}), 1), 0.2));
  CHECK(clip_factor(on(where, {3, 4}), 6) == 1);
}

} // namespace

TEST_CASE("updates match their definitions at odd lengths") {
  check_updates({});
}

TEST_CASE("sums and norms match their definitions at odd lengths") {
  check_sums_and_norms({});
}

TEST_CASE("two vectors meet half-way, however far apart they are") {
  for_each_instruction_set([] { check_meetings({}); });
}

TEST_CASE("a non-finite value is found wherever it is") {
  for_each_instruction_set([] { check_non_finite_values({}); });
}

TEST_CASE("neither the instruction set nor the number of threads changes a bit") {
  const trial operands(odd_sizes.back());
  const double best_norm = norm(on({}, operands.gradient));
  for (const auto& tested : rules) {
    const auto best = operands.run(tested, {});
    int threads = 0;
    for_each_instruction_set([&] {
      omp_set_num_threads(++threads);
      CHECK((operands.run(tested, {}) == best));
      CHECK(norm(on({}, operands.gradient)) == best_norm);
    });
  }
}

TEST_CASE("an inactive segment keeps every bit") {
  const floats theta{-0.0F, 1e-42F, 3};
  const std::array frozen{segment{.size = 3, .weight_decay = 0.5F, .active = false}};
  tensor unused;
  const auto next =
      sgd_step({on({}, theta), on({}, {1, 1, 1}), frozen, 0.1}, sgd_parameters{}, unused);
  const auto values = fetched(next.value_or(tensor::zeros(3)));
  for (size_t i = 0; i < theta.size(); ++i)
    CHECK(std::bit_cast<uint32_t>(values[i]) == std::bit_cast<uint32_t>(theta[i]));
}

TEST_CASE("a tensor's memory is reused once its last holder lets go, and not before") {
  auto first = tensor::uninitialized(123'457);
  const float* memory = first.data();
  auto holder = std::exchange(first, {});
  const auto second = tensor::uninitialized(123'457);
  CHECK(second.data() != memory);
  holder = {};
  CHECK((tensor::uninitialized(123'457).data() == memory) == reuses_memory);
}

TEST_CASE("the CUDA kernels match the definitions, and the CPU's bits", "[cuda]") {
  if (!has_gpu())
    return;
  const device gpu{.gpu = 0};
  check_updates(gpu);
  check_sums_and_norms(gpu);
  check_meetings(gpu);
  check_non_finite_values(gpu);
  const trial operands(odd_sizes.back());
  for (const auto& tested : rules)
    CHECK((operands.run(tested, gpu) == operands.run(tested, {})));
}

} // namespace starling::test::kernels_tests
