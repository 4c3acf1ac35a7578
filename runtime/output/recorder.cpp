#include <cmath>
#include <fstream>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/runtime/output/recorder.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {
namespace {

nlohmann::json read_summary(const std::filesystem::path& file) {
  const auto summary = nlohmann::json::parse(std::ifstream(file), nullptr, false);
  return summary.is_object() ? summary : nlohmann::json::object();
}

/// Where the model waits until it is known to be the run's.
std::filesystem::path candidate_model(const run_folder& folder) {
  return folder.has_rivals() ? folder.own() / folder.model().filename() : folder.model();
}

/// Of the servers that share a folder, the first to finish has the last word, or else the furthest.
void write_summary(const run_folder& folder, const run_summary& summary) {
  if (!folder.has_rivals()) {
    write_text_file(folder.summary(), to_json(summary));
    return;
  }
  folder.exclusively([&] {
    auto rival = read_summary(folder.summary());
    if (rival["status"] == "finished" || (summary.result.end.status != run_status::finished &&
                                          rival["steps"] > summary.result.steps))
      return;
    if (summary.model_sha256)
      rename(candidate_model(folder), folder.model());
    write_text_file(folder.summary(), to_json(summary));
  });
}

} // namespace

recorder::recorder(const plan& run, placement where, const run_folder& folder,
                   std::function<bool()> gives_up)
    : plan_(run),
      folder_(folder),
      gives_up_(std::move(gives_up)),
      metrics_(folder.metrics()),
      pushes_(folder.pushes()),
      evaluator_(make_learner(run.task, where)) {}

const measurement& recorder::record(measurement point) {
  last_ = std::move(point);
  if (const auto snapshot = std::exchange(last_.snapshot, std::nullopt))
    last_.score = evaluator_->evaluate(*snapshot, gives_up_);
  metrics_.append(to_json(last_));
  return last_;
}

void recorder::record(const final_model& trained) {
  model_sha256_ = save_safetensors(candidate_model(folder_), plan_.tensors, trained.values,
                                   plan_.task.data ? plan_.task.data->scale : std::nullopt);
}

run_summary recorder::finish(server_result result, std::optional<std::string> trace_sha256) const {
  if (result.end.status == run_status::finished && last_.score && !std::isfinite(last_.score->loss))
    result.end = {.status = run_status::failed,
                  .reason = "training diverged: the test loss is not finite; lower optimizer.lr"};
  run_summary summary{.result = std::move(result),
                      .last = last_,
                      .model_sha256 = model_sha256_,
                      .trace_sha256 = std::move(trace_sha256)};
  write_summary(folder_, summary);
  return summary;
}

std::string settings_text(const plan& run) {
  return fmt::format("{}, under Starling {}.\n{}", settings_header, STARLING_VERSION,
                     to_cluster_file(run.file.in_force()));
}

std::optional<run_status> recorded_status(const std::filesystem::path& summary) {
  const auto recorded = read_summary(summary)["status"];
  for (const auto status : {run_status::finished, run_status::failed, run_status::interrupted})
    if (recorded == name_of(status))
      return status;
  return std::nullopt;
}

void record_failure(const run_folder& folder, const std::string& reason) {
  if (!exists(folder.summary()))
    write_summary(folder, {.result = {.end = {.status = run_status::failed, .reason = reason}}});
}

} // namespace starling
