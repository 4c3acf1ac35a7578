#include <fstream>

#include <nlohmann/json.hpp>

#include <starling/runtime/output/shared_results.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;

nlohmann::json field_of(const fs::path& summary, const char* name) {
  const auto fields = nlohmann::json::parse(std::ifstream(summary), nullptr, false);
  return fields.contains(name) ? fields[name] : nlohmann::json();
}

std::pair<bool, int64_t> merit_of(const fs::path& summary) {
  const auto steps = field_of(summary, "steps");
  return {recorded_status(summary) == run_status::finished,
          steps.is_number() ? steps.get<int64_t>() : -1};
}

} // namespace

std::optional<run_status> recorded_status(const fs::path& summary) {
  const auto recorded = field_of(summary, "status");
  for (const auto status : {run_status::finished, run_status::failed, run_status::interrupted})
    if (recorded == name_of(status))
      return status;
  return std::nullopt;
}

void publish_best_result(run_folder& folder) {
  folder.leave([&](bool is_last) {
    auto candidates = folder.in_all_nodes(folder.summary().filename());
    if (candidates.empty() || exists(folder.summary()))
      return;
    std::ranges::sort(candidates);
    const auto best = std::ranges::max(candidates, {}, merit_of);
    if (!is_last && recorded_status(best) != run_status::finished)
      return;
    if (const auto model = best.parent_path() / folder.model().filename(); exists(model))
      rename(model, folder.model());
    rename(best, folder.summary());
  });
}

} // namespace starling
