#include <utility>

#include <starling/runtime/output/atomic_file.hpp>
#include <starling/runtime/output/recorder.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {

recorder::recorder(const plan& run, const run_folder& folder)
    : plan_(run),
      folder_(folder),
      metrics_(create_file(folder.metrics())),
      evaluator_(make_learner(run.task, run.place(run.server_node()))) {
  // The user may be running this very file again, perhaps with comments of their own in it.
  if (!exists(folder.settings()) || !equivalent(folder.settings(), run.file.file()))
    write_text_file(folder.settings(), "# The settings in force, under Starling " STARLING_VERSION
                                       ".\n" +
                                           to_cluster_file(run.file.in_force()));
}

void recorder::record(const timed_event& item) {
  write_all(metrics_, to_json(item), folder_.metrics());
}

const measurement& recorder::record(measurement point) {
  if (const auto snapshot = std::exchange(point.snapshot, std::nullopt))
    point.score = evaluator_->evaluate(*snapshot);
  last_ = std::move(point);
  write_all(metrics_, to_json(last_), folder_.metrics());
  return last_;
}

run_summary recorder::finish(server_result result) const {
  run_summary summary{.result = std::move(result), .last = last_};
  try {
    if (summary.result.steps > 0)
      summary.model_sha256 =
          save_safetensors(folder_.model(), plan_.tensors, summary.result.final_model);
  } catch (const std::runtime_error& failure) {
    summary.result.end = {.status = run_status::failed, .reason = failure.what()};
  }
  write_text_file(folder_.summary(), to_json(summary));
  return summary;
}

void record_failure(const run_folder& folder, const std::string& reason) {
  const run_summary summary{.result = {.end = {.status = run_status::failed, .reason = reason}}};
  write_text_file(folder.summary(), to_json(summary));
}

} // namespace starling
