#include <algorithm>
#include <array>
#include <numeric>

#include <zlib.h>

#include <starling/runtime/node/workload/dataset.hpp>

namespace starling {
namespace {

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

} // namespace starling
