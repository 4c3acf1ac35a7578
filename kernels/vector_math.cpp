#include <algorithm>
#include <array>
#include <cmath>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling::kernels {

bool run(const operation& work, size_t begin, size_t end, device where) {
  if (begin == end)
    return true;
  return where.is_cuda() ? cuda::run(work, begin, end, where) : cpu::run(work, begin, end);
}

bool all_finite(const tensor& values) {
  return run(finite_operation{values.data()}, 0, values.size(), values.where());
}

double norm(const tensor& values) {
  return std::sqrt(values.where().is_cuda()
                       ? cuda::squared_norm(values.data(), values.size(), values.where())
                       : cpu::squared_norm(values.data(), values.size()));
}

float clip_factor(const tensor& values, double norm_max) {
  return static_cast<float>(std::min(1.0, norm_max / (norm(values) + 1e-6)));
}

tensor weighted_sum(std::span<const term> terms) {
  invariant(!terms.empty(), "a sum has a term");
  auto sum = tensor::uninitialized(terms[0].values.size(), terms[0].values.where());
  sum_operation pass{.out = sum.mutable_data()};
  for (const auto& next : terms) {
    invariant(next.values.size() == sum.size() && next.values.where() == sum.where(),
              "the terms of a sum are alike");
    pass.rows[pass.row_count] = next.values.data();
    pass.factors[pass.row_count] = next.factor;
    if (++pass.row_count == sum_operation::rows_max || &next == &terms.back()) {
      run(pass, 0, sum.size(), sum.where());
      pass.row_count = 0;
      pass.accumulate = true;
    }
  }
  return sum;
}

tensor scaled(float factor, const tensor& values) {
  return weighted_sum(std::array{term{.factor = factor, .values = values}});
}

meeting meet_half_way(const tensor& own, const tensor& theirs) {
  invariant(own.size() == theirs.size() && own.where() == theirs.where(), "the two are alike");
  meeting result{.middle = tensor::uninitialized(own.size(), own.where()),
                 .their_change = tensor::uninitialized(own.size(), own.where())};
  run(half_way_operation{own.data(), theirs.data(), result.middle.mutable_data(),
                         result.their_change.mutable_data()},
      0, own.size(), own.where());
  return result;
}

} // namespace starling::kernels
