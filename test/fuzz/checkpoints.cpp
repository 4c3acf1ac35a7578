// A checkpoint, a pipeline that is restored from it, and the next steps of that pipeline.

#include <starling/actors/server/pipeline.hpp>
#include <starling/runtime/storage/checkpoints/checkpoint_file.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/test/fuzz/inputs.hpp>

namespace starling::fuzz {
namespace {

constexpr int worker_count = 3;
constexpr size_t parameter_count = 9;
constexpr size_t digest_bytes = 64;

pipeline pipeline_with(const std::string& keys, trained_tensors parts = {}) {
  config::document file(keys + "\nrun.steps = 100\n[[node]]\nname = 'all'\nservers = 1", "fuzz");
  file.set("node.0.workers=" + std::to_string(worker_count));
  const auto cluster = config::read_cluster(file);
  auto settings = training_settings::read(file, cluster);
  file.check();
  settings.steps = cluster.run.steps.value();
  settings.parts = std::move(parts);
  return {std::move(settings),
          {some_values(parameter_count), {some_values(1), tensor::of(std::array<int64_t, 1>{})}}};
}

/// Between them they have every kind of state.
const auto& fresh_pipelines() {
  static const std::array all{
      pipeline_with("staleness.rule = 'asap'\noptimizer.momentum = 0.9"),
      pipeline_with("staleness.rule = 'dasgd'"),
      pipeline_with("staleness.softsync = 1\noptimizer.kind = 'adamw'",
                    {.tensors = {{4, 0}, {5, 0}}, .groups = 1}),
      pipeline_with("protocol.kind = 'sync'\ncompression = {kind = 'local_topk', k = 2}"),
      pipeline_with("protocol.kind = 'sync'\nworker.momentum = 0.9\n"
                    "compression = {kind = 'true_topk', k = 2}"),
      pipeline_with("protocol.kind = 'sync'\noptimizer.momentum = 0.9\n"
                    "compression = {kind = 'sketch', k = 2, rows = 3, columns = 2}"),
      pipeline_with("protocol.kind = 'sync'\nworker.momentum = 0.9\n"
                    "aggregation.rule = 'centered_clipping'"),
      pipeline_with("protocol.kind = 'async'\naggregation.rule = 'median'")};
  return all;
}

pipeline fresh_pipeline(size_t choice) {
  const auto& like = fresh_pipelines().at(choice);
  return {like.given(), like.model()};
}

void train(pipeline& server, int pushes) {
  const auto gradient = server.codecs().upload->encode(some_values(parameter_count));
  step_settings how;
  if (server.given().parts.groups > 0)
    how = {.groups = {{.lr = 0.1, .momentum = 0.9, .beta2 = 0.99, .eps = 1e-8}}, .unused = {1}};
  for (int turn = 0; turn < pushes; ++turn) {
    const int worker = turn % worker_count;
    server.judge({.head = {.from = member::worker(worker)},
                  .seq = server.seq_due(worker),
                  .version = server.version(),
                  .gradient = gradient,
                  .buffers = server.model().buffers,
                  .examples = 4,
                  .settings = how.encode()},
                 worker_count);
    server.advance(worker_count);
  }
}

/// The input lacks the checksum, which no change would get past.
std::optional<checkpoint> checkpoint_in(std::string_view input) {
  const auto bytes = safetensors_file(input);
  sha256 digest;
  digest.add(bytes);
  try {
    return read_checkpoint(put_file("input", bytes + digest.digest()));
  } catch (const damaged_checkpoint&) {
    return std::nullopt;
  } catch (const config::error&) {
    return std::nullopt;
  }
}

void run_checkpoints(std::string_view input) {
  const size_t choice = take_choice(input, fresh_pipelines().size());
  const auto content = checkpoint_in(input);
  if (!content)
    return;
  auto server = fresh_pipeline(choice);
  if (is_refused([&] { server.restore(content->state); }))
    return;
  train(server, worker_count + 1);
  invariant(are_finite(server.model().parameters.values()), "the model is the last finite one");
  staleness_statistics all;
  for (const auto& [rank, record] : server.records())
    all.merge(record.staleness);
  (void)all.summarise(server.rule().bound());
  (void)server.save();
}

std::vector<std::string> checkpoint_seeds() {
  std::vector<std::string> seeds;
  for (size_t choice = 0; choice < fresh_pipelines().size(); ++choice) {
    auto server = fresh_pipeline(choice);
    server.fix_learning_rate(0.1);
    train(server, worker_count + 2); // Where there are rounds, two gradients are left waiting.
    write_checkpoint(scratch() / "seed", {server.save(), {{"run.seed", "1"}}});
    auto file = contents_of(scratch() / "seed");
    file.resize(file.size() - digest_bytes);
    seeds.push_back(with_choice(choice, safetensors_input(file)));
    fresh_pipeline(choice).restore(checkpoint_in(safetensors_input(file)).value().state);
  }
  return seeds;
}

} // namespace

const target checkpoints{run_checkpoints, checkpoint_seeds};

} // namespace starling::fuzz
