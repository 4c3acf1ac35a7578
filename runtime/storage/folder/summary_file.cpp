#include <fstream>

#include <nlohmann/json.hpp>

#include <starling/config/member.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/summary_file.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;

nlohmann::json field_of(const fs::path& summary, const char* name) {
  const auto fields = nlohmann::json::parse(std::ifstream(summary), nullptr, false);
  return fields.contains(name) ? fields[name] : nlohmann::json();
}

} // namespace

result_merit merit_of(const fs::path& summary) {
  const auto steps = field_of(summary, "steps");
  const auto actors = field_of(summary, "actors");
  result_merit found{recorded_status(summary) == run_status::finished,
                     steps.is_number_integer() ? steps.get<int64_t>() : -1};
  if (actors.contains(to_string(member::peer(0))))
    found.share_of_peers = static_cast<double>(std::count_if(
                               actors.begin(), actors.end(),
                               [](const auto& own) { return own.contains("exchanges"); })) /
                           static_cast<double>(actors.size());
  return found;
}

std::optional<run_status> recorded_status(const fs::path& summary) {
  const auto recorded = field_of(summary, "status");
  for (const auto status : {run_status::finished, run_status::failed, run_status::interrupted})
    if (recorded == name_of(status))
      return status;
  return std::nullopt;
}

std::optional<std::string> recorded_error(const fs::path& summary) {
  const auto cause = field_of(summary, "error");
  return cause.is_string() ? std::optional(cause.get<std::string>()) : std::nullopt;
}

bool has_finished(const fs::path& summary, int64_t steps) {
  const auto found = merit_of(summary);
  return found.is_finished && found.steps >= steps;
}

bool holds_unfinished_run(const fs::path& root) {
  return exists(root / "cluster.toml") &&
         recorded_status(root / "summary.json") != run_status::finished;
}

void mark_as_failed(const fs::path& summary, const std::string& reason) {
  auto fields = nlohmann::ordered_json::parse(std::ifstream(summary));
  fields["status"] = name_of(run_status::failed);
  fields["error"] = reason;
  write_text_file(summary, fields.dump(2) + "\n");
}

} // namespace starling
