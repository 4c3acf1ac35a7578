#include <fstream>

#include <nlohmann/json.hpp>

#include <starling/runtime/report/report.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/runtime/storage/folder/summary_file.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;

nlohmann::json field_of(const fs::path& summary, const char* name) {
  const auto fields = nlohmann::json::parse(std::ifstream(summary), nullptr, false);
  return fields.contains(name) ? fields[name] : nlohmann::json();
}

struct merit {
  bool is_finished = false;
  int64_t steps = -1;
  double share_of_peers = 1; ///< That went into the model.

  auto operator<=>(const merit&) const = default;
};

merit merit_of(const fs::path& summary) {
  const auto steps = field_of(summary, "steps");
  const auto actors = field_of(summary, "actors");
  merit found{recorded_status(summary) == run_status::finished,
              steps.is_number_integer() ? steps.get<int64_t>() : -1};
  if (actors.contains(to_string(member::peer(0))))
    found.share_of_peers = static_cast<double>(std::count_if(
                               actors.begin(), actors.end(),
                               [](const auto& own) { return own.contains("exchanges"); })) /
                           static_cast<double>(actors.size());
  return found;
}

} // namespace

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

void write_report(const run_folder& folder) {
  try {
    make_room_for(folder.report());
    write_text_file(folder.report(), report_page(std::array{folder.root()}));
  } catch (const std::exception& failure) {
    logger().warn("there is no report: {}", failure.what());
  }
}

void revoke_success(const run_folder& folder, const std::string& reason) {
  auto fields = nlohmann::ordered_json::parse(std::ifstream(folder.summary()));
  fields["status"] = name_of(run_status::failed);
  fields["error"] = reason;
  write_text_file(folder.summary(), fields.dump(2) + "\n");
  write_report(folder);
}

void publish_best_result(run_folder& folder) {
  folder.leave([&](bool is_last) {
    auto candidates = folder.in_all_nodes(folder.summary().filename());
    if (candidates.empty() || is_own_file(folder.summary()))
      return;
    const auto best = std::ranges::max(candidates, {}, merit_of);
    if (const auto found = merit_of(best);
        !is_last && (!found.is_finished || found.share_of_peers <= 0.5))
      return;
    if (const auto model = best.parent_path() / folder.model().filename(); is_own_file(model)) {
      make_room_for(folder.model());
      rename(model, folder.model());
    }
    make_room_for(folder.summary());
    rename(best, folder.summary());
    write_report(folder);
  });
}

} // namespace starling
