#include <algorithm>
#include <array>
#include <cmath>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling::kernels {

bool run(const std::vector<pass>& passes, device where) {
  if (where.is_cuda())
    return cuda::run(passes, where);
  return std::ranges::all_of(passes, [](const pass& next) {
    return next.begin == next.end || cpu::run(next.work, next.begin, next.end);
  });
}

void run_unchecked(const pass& work, device where) {
  if (where.is_cuda())
    cuda::run_unchecked(work, where);
  else
    run({work}, where);
}

bool all_finite(const tensor& values) {
  return run({{finite_operation{values.data()}, 0, values.size()}}, values.where());
}

double norm(const tensor& values) {
  return std::sqrt(values.where().is_cuda()
                       ? cuda::squared_norms(values.data(), 1, values.size(), values.where())[0]
                       : cpu::squared_norm(values.data(), values.size()));
}

float clip_factor(const tensor& values, double norm_max) {
  return static_cast<float>(std::min(1.0, norm_max / (norm(values) + 1e-6)));
}

tensor weighted_sum(std::span<const term> terms) {
  invariant(!terms.empty(), "a sum has a term");
  auto sum = tensor::uninitialized(terms[0].values.size(), terms[0].values.where());
  sum_operation work{.out = sum.mutable_data()};
  for (const auto& next : terms) {
    invariant(next.values.size() == sum.size() && next.values.where() == sum.where(),
              "the terms of a sum are alike");
    work.rows[work.row_count] = next.values.data();
    work.factors[work.row_count] = next.factor;
    if (++work.row_count == sum_operation::rows_max || &next == &terms.back()) {
      run_unchecked({work, 0, sum.size()}, sum.where());
      work.row_count = 0;
      work.accumulate = true;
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
  const half_way_operation work{own.data(), theirs.data(), result.middle.mutable_data(),
                                result.their_change.mutable_data()};
  run_unchecked({work, 0, own.size()}, own.where());
  return result;
}

} // namespace starling::kernels
