#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <zlib.h>

#include <starling/kernels/random.hpp>
#include <starling/runtime/node/workload/dataset.hpp>
#include <starling/runtime/training/data/idx.hpp>

namespace starling {
namespace {

dataset load_fashion_mnist() {
  const std::filesystem::path folder = "/usr/share/datasets/fashion-mnist";
  if (!exists(folder))
    throw std::runtime_error(fmt::format(
        "{} is missing; install Debian's package dataset-fashion-mnist, or use kind = \"idx\" with "
        "the `path` of a copy",
        folder.string()));
  return read_idx_folder(folder);
}

/// y = Xβ with no noise: X is uniform on (−3, 3) and β is standard normal.
dataset make_regression(int64_t rows, int64_t features, uint64_t seed) {
  random_stream draws(seed, "regression");
  std::vector<double> beta(static_cast<size_t>(features));
  std::ranges::generate(beta, [&] { return draws.normal(); });
  const auto draw_examples = [&](int64_t count) {
    std::vector<float> inputs;
    std::vector<float> targets;
    inputs.reserve(static_cast<size_t>(count * features));
    while (std::ssize(targets) < count) {
      double target = 0;
      for (const double coefficient : beta)
        target += coefficient * inputs.emplace_back(static_cast<float>(draws.uniform(-3, 3)));
      targets.push_back(static_cast<float>(target));
    }
    return example_set{.inputs = std::move(inputs), .targets = std::move(targets)};
  };
  return {.shape = {features}, .train = draw_examples(rows), .test = draw_examples((rows + 3) / 4)};
}

template <class T>
uLong add_to_checksum(uLong checksum, const std::vector<T>& values) {
  return crc32_z(checksum, reinterpret_cast<const Bytef*>(values.data()),
                 values.size() * sizeof(T));
}

} // namespace

int64_t dataset::features() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

void dataset::gather(const example_set& from, std::span<const int64_t> rows, float* inputs,
                     float* targets) const {
  const int64_t width = features();
  const auto [mean, deviation] = scale.value_or(pixel_scale{});
  std::array<float, 256> scaled{};
  for (size_t pixel = 0; pixel < scaled.size(); ++pixel)
    scaled[pixel] = scale ? (static_cast<float>(pixel) / 255 - static_cast<float>(mean)) /
                                static_cast<float>(deviation)
                          : static_cast<float>(pixel);
  for (const int64_t row : rows) {
    if (const auto* pixels = std::get_if<std::vector<uint8_t>>(&from.inputs))
      inputs = std::ranges::transform(std::span(*pixels).subspan(row * width, width), inputs,
                                      [&](uint8_t pixel) { return scaled[pixel]; })
                   .out;
    else
      inputs = std::copy_n(&std::get<std::vector<float>>(from.inputs)[row * width], width, inputs);
    *targets++ = from.targets[row];
  }
}

uint64_t dataset::fingerprint() const {
  // Generated targets are left out: their last bit may depend on the machine's maths library.
  const uLong labels = classes > 0 ? add_to_checksum(0, train.targets) : 0;
  return std::visit([&](const auto& inputs) { return add_to_checksum(labels, inputs); },
                    train.inputs);
}

dataset load_dataset(const config::data_table& settings, uint64_t seed) {
  if (settings.kind == config::data_kind::regression)
    return make_regression(settings.rows, settings.features, seed);
  return settings.kind == config::data_kind::idx ? read_idx_folder(settings.path)
                                                 : load_fashion_mnist();
}

} // namespace starling
