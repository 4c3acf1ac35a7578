#include <algorithm>

#include <fmt/format.h>

#include <starling/kernels/random.hpp>
#include <starling/runtime/training/data/built_in.hpp>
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

} // namespace

dataset load_dataset(const config::data_table& settings, uint64_t seed) {
  if (settings.kind == config::data_kind::regression)
    return make_regression(settings.rows, settings.features, seed);
  return settings.kind == config::data_kind::idx ? read_idx_folder(settings.path)
                                                 : load_fashion_mnist();
}

} // namespace starling
