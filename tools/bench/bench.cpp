#include <algorithm>
#include <chrono>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/kernels/cpu/backend.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

constexpr int warm_up_rounds = 4;
constexpr int timed_rounds = 15;

nlohmann::json present(const options& given, const timing& result, const std::string& figure,
                       double value) {
  if (!given.json)
    fmt::print("{:<32}{:>9.2f} ms  ({:.2f} to {:.2f})  {:.2f} {}\n", result.name,
               1e3 * result.median(), 1e3 * result.seconds.front(), 1e3 * result.seconds.back(),
               value, figure);
  return {{"name", result.name}, {"median_seconds", result.median()}, {figure, value}};
}

} // namespace

std::vector<timing> race(const std::vector<contender>& contenders) {
  using clock = std::chrono::steady_clock;
  std::vector<timing> results;
  results.reserve(contenders.size());
  for (const auto& next : contenders)
    results.push_back({.name = next.name});
  for (int round = -warm_up_rounds; round < timed_rounds; ++round) {
    for (size_t index = 0; index < contenders.size(); ++index) {
      const auto start = clock::now();
      contenders[index].work();
      const std::chrono::duration<double> took = clock::now() - start;
      if (round >= 0)
        results[index].seconds.push_back(took.count());
    }
  }
  for (auto& result : results)
    std::ranges::sort(result.seconds);
  return results;
}

void run(const options& given) {
  if (!given.json)
    fmt::print("{} parameters on {}; the median and range of {} rounds\n",
               fmt::group_digits(given.parameters),
               given.cuda ? "CUDA" : kernels::cpu::instruction_set(), timed_rounds);
  auto rows = nlohmann::json::array();
  if (given.part != "wire") {
    const auto results = time_updates(given);
    for (const auto& result : results)
      rows.push_back(present(given, result, "x axpy", result.median() / results[0].median()));
  }
  if (given.part != "updates") {
    const auto result = time_wire(given);
    const double gigabytes = 2e-9 * sizeof(float) * static_cast<double>(given.parameters);
    rows.push_back(present(given, result, "GB/s", gigabytes / result.median()));
  }
  if (given.json)
    fmt::print("{}\n", rows.dump(2));
}

} // namespace starling::bench
