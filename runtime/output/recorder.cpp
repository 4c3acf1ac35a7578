#include <cmath>
#include <utility>

#include <fmt/format.h>

#include <starling/runtime/output/recorder.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {

recorder::recorder(const plan& run, const run_folder& folder, std::function<bool()> gives_up)
    : plan_(run),
      folder_(folder),
      gives_up_(std::move(gives_up)),
      metrics_(folder.metrics()),
      pushes_(folder.pushes()),
      evaluator_(make_learner(run.task, run.place(run.server_node()))) {
  if (!folder.has_foreign_settings()) // Else it is the very file that is being run.
    write_text_file(folder.settings(), settings_text(run));
}

const measurement& recorder::record(measurement point) {
  last_ = std::move(point);
  if (const auto snapshot = std::exchange(last_.snapshot, std::nullopt))
    last_.score = evaluator_->evaluate(*snapshot, gives_up_);
  metrics_.append(to_json(last_));
  return last_;
}

void recorder::record(const final_model& trained) {
  model_sha256_ = save_safetensors(folder_.model(), plan_.tensors, trained.values,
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
  write_text_file(folder_.summary(), to_json(summary));
  return summary;
}

std::string settings_text(const plan& run) {
  return fmt::format("{}, under Starling {}.\n{}", settings_header, STARLING_VERSION,
                     to_cluster_file(run.file.in_force()));
}

void record_failure(const run_folder& folder, const std::string& reason) {
  const run_summary summary{.result = {.end = {.status = run_status::failed, .reason = reason}}};
  write_text_file(folder.summary(), to_json(summary));
}

} // namespace starling
