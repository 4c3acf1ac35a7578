// A safetensors file: by itself, as a data set, and as a model's first values.

#include <starling/runtime/storage/safetensors/safetensors.hpp>
#include <starling/runtime/storage/safetensors/safetensors_reader.hpp>
#include <starling/runtime/training/data/tensor_files.hpp>
#include <starling/test/fuzz/datasets.hpp>

namespace starling::fuzz {
namespace {

layout model_layout() {
  return {{.name = "w", .shape = {2, 3}, .aliases = {"tied"}},
          {.name = "b", .shape = {2}, .type = element_type::named("bfloat16")},
          {.name = "mean", .shape = {2}, .home = storage::real_buffers},
          {.name = "count", .home = storage::integer_buffers}};
}

/// With the types of x and y.
layout data_layout(std::string_view inputs, std::string_view targets) {
  const auto typed = [](std::string name, std::vector<int64_t> shape, std::string_view type_name) {
    const auto* type = element_type::named(type_name);
    const auto home = type->is_real ? storage::parameters : storage::integer_buffers;
    return named_tensor{std::move(name), std::move(shape), home, type};
  };
  return {typed("x", {2, 1, 2}, inputs), typed("y", {2}, targets)};
}

std::string saved(const layout& tensors) {
  auto values = zeros_like(sizes_of(tensors));
  values.parameters = some_values(values.parameters.size());
  save_safetensors(scratch() / "seed", tensors, values);
  return contents_of(scratch() / "seed");
}

void read_every_tensor(safetensors_reader& file, size_t file_bytes) {
  for (const auto& name : file.names()) {
    const auto* item = file.find(name); // A name is changed if it is not fit to print.
    if (item == nullptr || item->type == nullptr)
      continue;
    invariant(item->begin + item->size * item->type->bytes <= file_bytes, "it is within the file");
    std::vector<char> values(item->size * (item->type->is_real ? sizeof(float) : sizeof(int64_t)));
    file.read(*item, values.data());
  }
}

void run_safetensors(std::string_view input) {
  static const auto sound_set = put_file("sound", saved(data_layout("float32", "int64")));
  const auto bytes = safetensors_file(input);
  const auto path = put_file("input", bytes);
  std::optional<safetensors_reader> file;
  if (is_refused([&] { file.emplace(path); }))
    return;
  read_every_tensor(file.value(), bytes.size());

  for (const auto& training_set : {path, sound_set}) {
    dataset data;
    if (!is_refused([&] { read_test_file(path, data = read_training_file(training_set)); }))
      check_dataset(data);
  }

  weights loaded;
  if (!is_refused([&] { loaded = load_safetensors(path, model_layout()); }))
    invariant(sizes_of(model_layout()).fit(loaded.parameters, loaded.buffers) &&
                  are_finite(loaded.parameters.values()) &&
                  are_finite(loaded.buffers.reals.values()),
              "a model is whole and finite");
}

std::vector<std::string> safetensors_seeds() {
  std::vector seeds{saved(model_layout()), safetensors_input(saved(model_layout()))};
  for (const char* inputs : {"float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8"})
    for (const char* targets : {"float32", "int64", "bool"})
      seeds.push_back(safetensors_input(saved(data_layout(inputs, targets))));
  return seeds;
}

} // namespace

const target safetensors{run_safetensors, safetensors_seeds};

} // namespace starling::fuzz
