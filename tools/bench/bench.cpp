#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/runtime/training/on_demand.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

const against_libtorch& libtorch_parts() {
  return *reinterpret_cast<const against_libtorch* (*)()>(
      torch_library_symbol("starling_torch_benchmarks"))();
}

nlohmann::json present(const options& given, const timing& result, const std::string& figure,
                       double value) {
  if (!given.json)
    fmt::print("{:<32}{:>9.2f} ms  ({:.2f} to {:.2f})  {:.2f} {}\n", result.name,
               1e3 * result.median(), 1e3 * result.seconds.front(), 1e3 * result.seconds.back(),
               value, figure);
  return {{"name", result.name}, {"median_seconds", result.median()}, {figure, value}};
}

void present_duels(const options& given, const std::vector<duel>& duels, nlohmann::json& rows) {
  for (const auto& [pytorch, starling] : duels)
    for (const auto& result : {pytorch, starling})
      rows.push_back(
          present(given, result, "x PyTorch's speed", pytorch.median() / result.median()));
}

void present_compression(const options& given, nlohmann::json& rows) {
  const auto results = libtorch_parts().time_compression(given);
  present_duels(given, results.duels, rows);
  for (const auto& result : results.inputs)
    rows.push_back(
        present(given, result, "x random", result.median() / results.inputs[0].median()));
  const double gigabytes = 1e-9 * sizeof(float) * static_cast<double>(given.parameters);
  for (const auto& result : results.codecs)
    rows.push_back(present(given, result, "GB/s", gigabytes / result.median()));
}

void present_aggregation(const options& given, nlohmann::json& rows) {
  if (!given.json)
    fmt::print("{} gradients, f = {}; {} rounds for PyTorch\n", aggregation_rows,
               aggregation_faulty, few_rounds.timed);
  const auto results = libtorch_parts().time_aggregation(given);
  present_duels(given, results.kernels, rows);
  for (const auto& stage : results.stages)
    rows.push_back(present(given, stage.time, "gradients of scratch", stage.scratch_gradients));
}

} // namespace

void run(const options& given) {
  if (!given.json)
    fmt::print("{} parameters on {}; medians and ranges\n", fmt::group_digits(given.parameters),
               given.cuda ? "CUDA" : kernels::cpu::instruction_set());
  auto rows = nlohmann::json::array();
  if (given.part.empty() || given.part == "updates") {
    const auto results = libtorch_parts().time_updates(given);
    for (const auto& result : results)
      rows.push_back(present(given, result, "x axpy", result.median() / results[0].median()));
  }
  if (given.part.empty() || given.part == "wire") {
    const double gigabytes = 2e-9 * sizeof(float) * static_cast<double>(given.parameters);
    for (const auto& result : time_wire(given))
      rows.push_back(present(given, result, "GB/s", gigabytes / result.median()));
  }
  if (given.part == "kernels")
    for (const auto& result : libtorch_parts().time_headline_kernels(given))
      rows.push_back(present(given, result, "a second", 1 / result.median()));
  if (given.part == "aggregation")
    present_aggregation(given, rows);
  if (given.part == "compression")
    present_compression(given, rows);
  if (given.json)
    fmt::print("{}\n", rows.dump(2));
}

} // namespace starling::bench
