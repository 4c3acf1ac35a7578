#include <cmath>
#include <utility>

#include <unistd.h>

#include <fmt/format.h>

#include <starling/actors/compression/soundness.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/data/splits.hpp>
#include <starling/runtime/output/safetensors.hpp>
#include <starling/runtime/plan.hpp>

namespace starling {
namespace {

using config::model_kind;
using config::split_kind;

std::vector<std::vector<int64_t>> fixed_split(const config::document& file,
                                              const config::cluster& cluster,
                                              const workload& task) {
  const auto& keys = cluster.data;
  const int workers = cluster.trainers();
  auto split = keys.split == split_kind::by_class
                   ? class_split(*task.data, workers)
                   : dirichlet_split(*task.data, workers, keys.alpha, keys.batch, task.seed);
  if (split)
    return std::move(*split);
  if (keys.split == split_kind::dirichlet)
    throw file.error_at("data.alpha",
                        fmt::format("every draw leaves one of the {} workers with under a batch "
                                    "of {}; raise it, or lower data.batch",
                                    workers, keys.batch));
  throw file.error_at(
      "data.split",
      fmt::format("cuts each of the {0} classes among equally many workers, each with an example "
                  "or more, which {1} workers do not allow; use {0}, or a small multiple of it",
                  task.data->classes, workers));
}

workload load_workload(const config::document& file, const config::cluster& cluster) {
  workload task{.model = cluster.model, .seed = static_cast<uint64_t>(cluster.run.seed)};
  if (task.model.kind == model_kind::synthetic || task.model.is_external())
    return task;
  try {
    task.data = std::make_shared<dataset>(load_dataset(cluster.data, task.seed));
  } catch (const std::runtime_error& failure) {
    throw file.error_at(cluster.data.path.empty() ? "data.kind" : "data.path", failure.what());
  }
  const int64_t examples = task.data->train.size();
  if (examples < cluster.trainers())
    throw file.error_at(cluster.nodes.back().table + (cluster.is_gossip() ? ".peers" : ".workers"),
                        fmt::format("{} workers cannot share {} training examples; use fewer "
                                    "workers or more data",
                                    cluster.trainers(), examples));
  const auto& shape = task.data->shape;
  if (task.model.kind == model_kind::cnn &&
      (shape.size() < 2 || shape.back() < 4 || shape.end()[-2] < 4))
    throw file.error_at(
        "model.kind",
        fmt::format(R"(needs images of at least 4 x 4, but the inputs are {}; use "mlp")",
                    fmt::join(shape, " x ")));
  task.dealer.emplace(examples, cluster.trainers(), cluster.data.batch, task.seed);
  if (cluster.data.split != split_kind::iid)
    task.dealer->fix(fixed_split(file, cluster, task));
  return task;
}

/// Refuses a size that is surely a slip, before the kernel kills the process for it.
void check_model_fits(const config::document& file, const char* key, double parameters) {
  const double needed = 3 * parameters * sizeof(float); // Two snapshots and a gradient.
  const auto memory = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (needed > memory)
    throw file.error_at(key, fmt::format("needs at least {:.0f} GB to train, and this machine has "
                                         "{:.0f} GB; use a smaller model",
                                         needed / 1e9, memory / 1e9));
}

void check_model_fits(const config::document& file, const workload& task) {
  auto parameters = static_cast<double>(task.model.parameters);
  double width = task.data ? static_cast<double>(task.data->features()) : 0;
  for (const int64_t next : task.model.hidden)
    parameters += std::exchange(width, static_cast<double>(next)) * static_cast<double>(next);
  check_model_fits(file, task.data ? "model.hidden" : "model.parameters", parameters);
}

int64_t count_steps(const config::cluster& cluster, const workload& task,
                    const admission_rule& rule) {
  if (!cluster.run.epochs || !task.dealer)
    return cluster.run.steps.value_or(1);
  const int workers = cluster.trainers();
  const auto gradients = std::llround(
      *cluster.run.epochs * static_cast<double>(workers * task.dealer->batches_per_epoch()));
  const int per_step = cluster.is_gossip() ? workers : rule.gradients_per_update(workers);
  return std::max<int64_t>(1, gradients / (per_step * cluster.worker.local_steps));
}

void check_steps_are_reached(const config::document& file, const config::cluster& cluster,
                             int64_t steps, const fault_plan& faults) {
  const auto check = [&](const std::string& path, int64_t step, int64_t end,
                         std::string_view what) {
    if (step >= end)
      throw file.error_at(
          path,
          fmt::format("{} has no effect, since the run ends at step {}; lower it or remove it",
                      what, end));
  };
  const auto check_schedule = [&](const std::string& table, const config::optimizer_table& keys,
                                  int64_t end) {
    if (keys.schedule == config::schedule_kind::cosine ||
        keys.schedule == config::schedule_kind::linear)
      check(table + ".warmup", keys.warmup, end, "the schedule after it");
    for (const int64_t milestone : keys.milestones)
      check(table + ".milestones", milestone, end, std::to_string(milestone));
  };
  check_schedule("optimizer", cluster.optimizer, steps);
  check_schedule("worker.optimizer", cluster.worker.optimizer, steps * cluster.worker.local_steps);
  for (const auto& next : faults)
    check(next.table + ".at_step", next.at_step.value_or(0), steps, "the fault");
}

/// Tells the pipeline's settings what they need to know of the data and the model.
void complete(pipeline::settings& training, const workload& task, const layout& tensors) {
  for (const auto& item : tensors)
    if (item.home == storage::parameters)
      training.compressed.tensor_sizes.push_back(item.size());
  for (int rank = 0; training.sample && task.dealer && rank < training.workers; ++rank)
    training.sample->turns.at(rank) =
        std::max<int64_t>(1, task.dealer->batches_of(rank) / training.local_steps);
}

wire::fact fact_about(const named_tensor& item, bool is_external) {
  auto text = fmt::format("{}[{}]", item.type->name, fmt::join(item.shape, ", "));
  if (is_external && item.home != storage::parameters)
    text += ", a buffer";
  if (item.group > 0)
    text += fmt::format(", in group {}", item.group);
  if (!item.aliases.empty())
    text += ", tied to " + config::listed(item.aliases, "and");
  return {.name = "the tensor " + item.name, .value = std::move(text)};
}

} // namespace

void plan::adopt(model_description described) {
  own_optimizer = settle_optimizer(file, cluster, training.guard, described.optimizer());
  auto again = file; // Reading it would record each key a second time.
  auto settled = pipeline::settings::read(again, cluster);
  again.check();
  settled.steps = training.steps;
  training = std::move(settled);
  tensors = described.tensors();
  const auto sizes = sizes_of(tensors);
  check_model_fits(file, "model.kind", static_cast<double>(sizes.bytes()) / sizeof(float));
  check_compression_fits(file, cluster, sizes.parameters);
  complete(training, task, tensors);
  for (const auto& item : tensors)
    if (item.home == storage::parameters)
      training.parts.tensors.push_back({.size = item.size(), .group = item.group});
  if (own_optimizer == optimizer_role::carried)
    training.parts.groups = described.optimizer().value().groups;
  external = std::move(described);
}

weights plan::read_init() const {
  try {
    return load_safetensors(cluster.model.init, tensors);
  } catch (const std::runtime_error& failure) {
    throw file.error_at("model.init", failure.what());
  }
}

std::vector<config::node> plan::hubs() const {
  std::vector<config::node> found;
  std::ranges::copy_if(cluster.nodes, std::back_inserter(found),
                       [](const auto& node) { return node.owners().count > 0; });
  return found;
}

std::vector<config::node> plan::nodes_named(std::string_view name) const {
  const auto is_it = [&](const std::string& known) {
    return !known.empty() && config::lower_case(known) == config::lower_case(name);
  };
  std::vector<config::node> group;
  std::vector<std::string> names;
  for (const auto& node : cluster.nodes) {
    if (is_it(node.name))
      return {node};
    if (is_it(node.group))
      group.push_back(node);
    names.push_back(node.name);
  }
  if (!group.empty())
    return group;
  throw config::error(fmt::format("--name {}: {} has no such node; use {}", config::printable(name),
                                  file.file().string(), config::listed(names)));
}

placement plan::place(const config::node& node) const {
  try {
    return starling::place(node.device);
  } catch (const std::runtime_error& failure) {
    throw file.error_at(node.table + ".device", failure.what());
  }
}

std::vector<wire::fact> plan::facts() const {
  std::vector<wire::fact> all;
  for (const auto& setting : file.in_force())
    if (setting.shared)
      all.push_back({.name = setting.path, .value = setting.text});
  if (task.data)
    all.push_back({.name = "the training data",
                   .value = fmt::format("{} examples with checksum {:08x}", task.data->train.size(),
                                        task.data->fingerprint())});
  for (const auto& item : tensors)
    all.push_back(fact_about(item, external.has_value()));
  if (external)
    std::ranges::copy(external->facts(), std::back_inserter(all));
  if (!first_values.empty())
    all.push_back({.name = "the model's first values", .value = first_values});
  return all;
}

plan make_plan(config::document file) {
  auto cluster = config::read_cluster(file);
  auto training = pipeline::settings::read(file, cluster);
  auto peers = gossip::settings::read(file, cluster, training.guard.faulty());
  auto faults = read_faults(file, cluster);
  file.check();
  auto task = load_workload(file, cluster);
  check_model_fits(file, task);
  training.steps = count_steps(cluster, task, *training.make_rule());
  check_steps_are_reached(file, cluster, training.steps, faults);
  const int64_t eval_every = cluster.run.eval_every.value_or((training.steps + 9) / 10);
  if (!cluster.run.eval_every)
    file.table("run").per_node().record("eval_every", eval_every);
  layout tensors;
  if (!cluster.model.is_external()) {
    tensors = make_learner(task)->tensors();
    check_compression_fits(file, cluster, sizes_of(tensors).parameters);
    complete(training, task, tensors);
  }
  return {.file = std::move(file),
          .cluster = std::move(cluster),
          .task = std::move(task),
          .tensors = std::move(tensors),
          .training = std::move(training),
          .gossip = std::move(peers),
          .faults = std::move(faults),
          .eval_every = eval_every};
}

} // namespace starling
