#include <ATen/core/Tensor.h>
#include <ATen/ops/randn.h>

#include <starling/kernels/sparse.hpp>
#include <starling/runtime/training/models/module_binding.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {

std::vector<timing> time_headline_kernels(const options& given) {
  const auto where = device_for(given);
  const auto random = [&](int64_t size) {
    return flat_copy(at::randn({size}, to_torch(where)), where);
  };
  std::vector<tensor> rows(aggregation_rows);
  std::ranges::generate(rows, [&] { return random(aggregation_parameters); });
  const auto gradient = random(given.parameters);
  std::vector<contender> all{
      server_step(given, where, "sa_asgd push", {}),
      {"top-k", [&] { kernels::top_k(gradient, std::max<size_t>(1, gradient.size() / 100)); }},
      {"nnm", aggregation_step("pre = ['nnm']", rows).work}};
  for (const std::string rule : {"median", "trimmed_mean", "krum", "bulyan"})
    all.push_back(aggregation_step("rule = '" + rule + "'", rows));
  return race(all, {.warm_up = 2, .timed = 7});
}

} // namespace starling::bench
