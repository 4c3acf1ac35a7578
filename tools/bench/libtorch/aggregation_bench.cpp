#include <ATen/core/Tensor.h>
#include <ATen/ops/cdist.h>
#include <ATen/ops/randn.h>

#include <starling/actors/algorithms/aggregation/aggregator.hpp>
#include <starling/kernels/memory_pool.hpp>
#include <starling/runtime/training/models/module_binding.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

/// PyTorch gets its rows already stacked, although a server would first have to copy them so.
std::vector<duel> time_kernels(const at::Tensor& stacked, const kernels::row_set& rows) {
  const auto compare = [](const std::string& name, const std::function<at::Tensor()>& pytorch,
                          const std::function<void()>& starling) {
    // Fetching a value waits for a GPU, as Starling's kernels do.
    const auto finished = [&] { (void)pytorch().flatten()[0].item(); };
    return duel{.pytorch = race({{"PyTorch's " + name, finished}}, few_rounds).front(),
                .starling = race({{"Starling's " + name, starling}}).front()};
  };
  constexpr int n = aggregation_rows;
  constexpr int f = aggregation_faulty;
  return {
      compare(
          "median", [&] { return std::get<0>(stacked.median(0)); },
          [&] { mean_of_ranks(rows, kernels::middle_of(n)); }),
      compare(
          "trimmed mean", [&] { return std::get<0>(stacked.sort(0)).slice(0, f, n - f).mean(0); },
          [&] { mean_of_ranks(rows, {f, n - f - 1}); }),
      compare(
          "distances", [&] { return at::cdist(stacked, stacked); },
          [&] { squared_distances(rows); })};
}

aggregation_timings::stage time_stage(const std::string& keys, std::span<const tensor> rows) {
  const auto step = aggregation_step(keys, rows);
  const auto scratch_bytes = static_cast<double>(kernels::bytes_borrowed_by(step.work));
  return {.time = race({step}).front(),
          .scratch_gradients = scratch_bytes / static_cast<double>(rows[0].size_bytes())};
}

} // namespace

contender aggregation_step(const std::string& keys, std::span<const tensor> rows) {
  config::document file("[aggregation]\n" + keys, "bench");
  const auto aggregate = std::make_shared<aggregator>(aggregator::read(file.table("aggregation")));
  file.check();
  return {aggregate->name(), [=] { (*aggregate)({.rows = rows, .faulty = aggregation_faulty}); }};
}

aggregation_timings time_aggregation(const options& given) {
  const auto where = device_for(given);
  const auto stacked = at::randn({aggregation_rows, given.parameters}, to_torch(where));
  std::vector<tensor> rows(aggregation_rows);
  for (int row = 0; row < aggregation_rows; ++row)
    rows[row] = flat_copy(stacked[row], where);
  aggregation_timings results{.kernels = time_kernels(stacked, kernels::row_set(rows))};
  for (const auto& name : robust::rule_names())
    results.stages.push_back(time_stage("rule = '" + name + "'", rows));
  // A pre-aggregator only works out factors, which cost time when a rule applies them.
  for (const auto& name : robust::pre_aggregator_names()) {
    const auto* size = name == "bucketing" ? "bucket_size = 2" : "";
    results.stages.push_back(time_stage("pre = ['" + name + "']\n" + size, rows));
  }
  results.stages.push_back(time_stage("pre = ['nnm']\nrule = 'trimmed_mean'", rows));
  return results;
}

} // namespace starling::bench
