#include <starling/actors/algorithms/codecs/soundness.hpp>
#include <starling/actors/faults/tolerance.hpp>
#include <starling/runtime/node/launch/loading.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {
namespace {

void warn(const plan& run, const std::string& key, const std::string& text) {
  logger().warn("{}", run.file.error_at(key, text).what());
}

void warn_of_weak_points(const plan& run) {
  const auto& guard = run.training.guard;
  if (const auto reason = why_not_tolerated(run.faults, run.cluster, guard))
    warn(run, "fault", "this is more than the cluster tolerates: " + *reason);
  if (const int needed = guard.rows_needed() + guard.faulty(); run.cluster.workers_asked() < needed)
    warn(run, "aggregation.quorum",
         fmt::format("liars can stop the run by staying silent, since the rule needs {} gradients; "
                     "use {} workers",
                     guard.rows_needed(), needed));
  if (!run.lacks_model())
    warn_of_cautions(run);
}

/// The file's own model and data give way to an application's. How data is dealt out stays.
void make_room_for_brought_task(config::document& file) {
  file.set("model={kind='python'}");
  for (const std::string key : {"path", "rows", "features", "train", "test"})
    if (file.has("data." + key))
      file.set("data." + key + "=");
  file.set("data.kind=python");
}

} // namespace

void warn_of_cautions(const plan& run) {
  for (const auto& [key, text] :
       cautions_about(run.cluster, run.training.guard, sizes_of(run.tensors).parameters))
    warn(run, key, text);
}

config::document load_file(const host_options& given) {
  auto file =
      given.text ? config::document(*given.text, given.file) : config::document::read(given.file);
  if (given.brought.describe_data)
    make_room_for_brought_task(file);
  for (const auto& assignment : given.assignments)
    file.set(assignment);
  if (given.out || (given.spare_out && !file.has("run.out")))
    file.set("run.out=" + config::to_toml(given.out ? *given.out : given.spare_out.value_or("")));
  return file;
}

plan load_plan(const host_options& given) {
  auto file = load_file(given);
  auto probe = file; // So that a mistake elsewhere in it is logged in the form that it asks for.
  shape_log(config::read_log(probe));
  if (given.loop && !file.says("model.kind", "external"))
    throw file.error_at(
        "model.kind", R"(the model is your script's; say so with kind = "external" under [model])");
  for (const auto* kind : {"model.kind", "data.kind"})
    if (given.brought.describe_data && !file.says(kind, "python"))
      throw file.error_at(kind, "model= and dataset= take its place; remove it");
  auto run = make_plan(std::move(file), given.brought);
  if (!given.is_supervised())
    warn_of_weak_points(run);
  return run;
}

} // namespace starling
