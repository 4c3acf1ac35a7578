#include <cmath>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/config/text.hpp>
#include <starling/runtime/storage/safetensors/safetensors_reader.hpp>
#include <starling/runtime/training/data/tensor_files.hpp>

namespace starling {
namespace {

using file_entry = safetensors_reader::entry;

/// Integers are stored as floats until they are batched. A float holds them exactly up to this.
constexpr int64_t integer_max = int64_t{1} << 24U;
constexpr int64_t classes_max = 1'000'000;

std::string shape_text(std::span<const int64_t> shape) {
  return config::printable(fmt::format("[{}]", fmt::join(shape, ", ")), 100);
}

const file_entry& required(const safetensors_reader& file, const std::string& name) {
  const auto* item = file.find(name);
  if (item == nullptr)
    throw std::runtime_error(
        fmt::format("it has no tensor {}, only [{}]; save the inputs as x and the targets as y",
                    name, config::listed(file.names(), "and")));
  if (item->type == nullptr)
    throw std::runtime_error(
        fmt::format("its tensor {} is {}; save it as float32, or as int64 if it is whole numbers",
                    name, item->code));
  return *item;
}

/// Integers must be from `least` to `most`.
std::vector<float> values_in(safetensors_reader& file, const std::string& name, int64_t least,
                             int64_t most) {
  const auto& item = required(file, name);
  std::vector<float> values(item.size);
  const auto refuse_value = [&](auto value, size_t index, const std::string& advice) {
    throw std::runtime_error(fmt::format("its tensor {} has {} in row {}; {}", name, value,
                                         index / (item.size / item.shape.front()), advice));
  };
  if (item.type->is_real) {
    file.read(item, reinterpret_cast<char*>(values.data()));
    for (size_t index = 0; index < values.size(); ++index)
      if (!std::isfinite(values[index]))
        refuse_value(values[index], index, "mend or remove that row");
    return values;
  }
  std::vector<int64_t> numbers(item.size);
  file.read(item, reinterpret_cast<char*>(numbers.data()));
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (numbers[index] < least || numbers[index] > most)
      refuse_value(numbers[index], index, fmt::format("use numbers from {} to {}", least, most));
    values[index] = static_cast<float>(numbers[index]);
  }
  return values;
}

std::string form_of(const dataset& data) {
  return fmt::format("{} inputs of shape {} with {}", data.has_integer_inputs ? "integer" : "real",
                     shape_text(data.shape), data.classes > 0 ? "classes" : "real targets");
}

} // namespace

dataset read_training_file(const std::filesystem::path& path) {
  safetensors_reader file(path);
  const auto& x = required(file, "x");
  const auto& y = required(file, "y");
  if (x.shape.size() < 2 || x.size == 0)
    throw std::runtime_error(
        fmt::format("its tensor x has the shape {}; give it a row for each example, as in [N, 1] "
                    "or [N, 3, 32, 32]",
                    shape_text(x.shape)));
  if (y.shape.empty() || y.shape.front() != x.shape.front() ||
      std::cmp_not_equal(y.size, y.shape.front()))
    throw std::runtime_error(fmt::format(
        "its tensor y has the shape {}; give one class or value for each row of x, as in [{}]",
        shape_text(y.shape), x.shape.front()));
  const bool is_bytes = x.type->name == "uint8";
  dataset data{.shape = {x.shape.begin() + 1, x.shape.end()},
               .train = {.targets = values_in(file, "y", 0, classes_max - 1)},
               .has_integer_inputs = !x.type->is_real && !is_bytes};
  if (is_bytes)
    file.read_raw(
        x, reinterpret_cast<char*>(data.train.inputs.emplace<std::vector<uint8_t>>(x.size).data()));
  else
    data.train.inputs = values_in(file, "x", -integer_max, integer_max);
  if (!y.type->is_real)
    data.classes = static_cast<int64_t>(std::ranges::max(data.train.targets)) + 1;
  return data;
}

void read_test_file(const std::filesystem::path& path, dataset& data) {
  auto other = read_training_file(path);
  if (other.shape != data.shape || form_of(other) != form_of(data))
    throw std::runtime_error(fmt::format("it has {}, and the training set {}; save them alike",
                                         form_of(other), form_of(data)));
  data.classes = std::max(data.classes, other.classes);
  data.test = std::move(other.train);
}

} // namespace starling
