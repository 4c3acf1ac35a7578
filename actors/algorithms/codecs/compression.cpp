#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/codecs/sparseloco.hpp>
#include <starling/actors/algorithms/extensions/adapters.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

using config::codec_kind;

kernels::packing packing_for(codec_kind kind, const compression::settings& given) {
  using enum kernels::number_type;
  if (kind == codec_kind::sign) {
    std::vector<size_t> sizes(given.slices.size());
    std::ranges::transform(given.slices, sizes.begin(), &slice::size);
    return {.type = sign, .parts = std::move(sizes)};
  }
  return fragment_codec(kind, static_cast<size_t>(given.keys.block_size)).form();
}

shared_codec codec_for(codec_kind kind, config::portion k, const compression::settings& given,
                       size_t size) {
  if (kind == codec_kind::none || kind == codec_kind::true_topk)
    return make_plain_codec(size);
  if (kind == codec_kind::local_topk)
    return make_top_k_codec(size, k.of(size), packing_for(given.keys.values, given));
  if (kind == codec_kind::sparseloco)
    return make_sparseloco_codec(
        given.slices.empty() ? std::vector{slice{.size = size}} : given.slices,
        k.amount < 1 ? k.amount : k.amount / static_cast<double>(size));
  if (kind == codec_kind::custom)
    return adapted(given.keys.custom, size);
  return make_rounding_codec(size, packing_for(kind, given));
}

std::optional<kernels::sketch_shape> sketch_for(const compression::settings& given, size_t size) {
  if (given.keys.kind != codec_kind::sketch)
    return std::nullopt;
  return kernels::sketch_shape{.size = size,
                               .rows = static_cast<int>(given.keys.rows),
                               .columns = static_cast<uint32_t>(given.keys.columns),
                               .seed = given.seed,
                               .given_cells = given.given_cells};
}

} // namespace

compression::settings compression::settings::of(const config::cluster& cluster) {
  const auto& keys = cluster.compression;
  const bool moves_decay =
      keys.is_sparse() && cluster.optimizer.kind == config::optimizer_kind::sgd;
  return {.keys = keys,
          .seed = static_cast<uint64_t>(cluster.run.seed),
          .decays_at_worker = moves_decay,
          .worker_decay = moves_decay ? static_cast<float>(cluster.optimizer.weight_decay) : 0,
          // A client that is seldom sampled would hold a model only to find it out of date.
          .sends_changes =
              keys.download != codec_kind::none || (keys.is_sparse() && !cluster.is_sampled()),
          .sends_masks = keys.kind == codec_kind::true_topk && cluster.worker.momentum != 0};
}

compression::settings compression::settings::with(std::span<const int64_t> added_sizes) const {
  auto grown = *this;
  for (const int64_t size : added_sizes)
    grown.slices.push_back({.size = static_cast<size_t>(size)});
  return grown;
}

compression::compression(const settings& given, size_t parameters)
    : k(given.keys.k.of(parameters)),
      sketch(sketch_for(given, parameters)),
      gradient_size(sketch ? sketch->cells() : parameters),
      upload(sketch ? make_sketch_codec(*sketch)
                    : codec_for(given.keys.kind, given.keys.k, given, parameters)) {
  if (given.keys.download != codec_kind::none)
    download = codec_for(given.keys.download, given.keys.download_k, given, parameters);
}

float compression::clip_factor(const tensor& gradient, double norm_max) const {
  if (!sketch)
    return kernels::clip_factor(gradient, norm_max);
  return static_cast<float>(std::min(1.0, norm_max / kernels::norm_estimate(gradient, *sketch)));
}

} // namespace starling
