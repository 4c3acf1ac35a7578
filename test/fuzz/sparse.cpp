// The tensors of a push: a gradient under each codec, or a recipe.

#include <starling/actors/algorithms/codecs/codec.hpp>
#include <starling/actors/algorithms/codecs/sparseloco.hpp>
#include <starling/actors/algorithms/optimizers/step_settings.hpp>
#include <starling/test/fuzz/inputs.hpp>

namespace starling::fuzz {
namespace {

struct codec_case {
  shared_codec coder;
  size_t size = 0;
  size_t decoded_size = size;
  size_t entries_max = size;
};

/// The sizes leave a tail in every SIMD width, and the last has gaps of three bytes.
std::vector<codec_case> make_codec_cases() {
  using enum kernels::number_type;
  std::vector<codec_case> all{
      {make_plain_codec(37), 37},
      {make_sketch_codec({.size = 37, .rows = 3, .columns = 7}), 37, 21},
      {make_rounding_codec(77, {.type = sign, .parts = {3, 0, 70, 4}}), 77},
      {make_top_k_codec(5, 4, {}), 5, 5, 4}}; // So many go as a dense vector.
  for (const auto type : {float32, bf16, fp16, int8, sign}) {
    all.push_back({make_rounding_codec(77, {.type = type, .block_size = 33}), 77});
    all.push_back({make_top_k_codec(300, 40, {.type = type, .block_size = 7}), 300, 300, 40});
  }
  all.push_back({make_rounding_codec(77, {.type = int4, .block_size = 34}), 77});
  all.push_back({make_top_k_codec(20'000, 2, {}), 20'000, 20'000, 2});
  const std::array<slice, 2> tensors{{{.size = 66 * size_t{70}, .row_size = 70}, {.size = 5}}};
  all.push_back({make_sparseloco_codec(tensors, 0.01), 4625, 4625, 48});
  return all;
}

const std::vector<codec_case>& codec_cases() {
  static const auto all = make_codec_cases();
  return all;
}

trained_tensors some_tensors(size_t groups) {
  return {.tensors = {{3, 0}, {1, groups / 2}, {2, 0}}, .groups = groups};
}

void check_payload(const codec_case& given, const tensor& payload) {
  const auto found = given.coder->decode(payload, {});
  if (found.result != outcome::accepted) {
    invariant(found.result == outcome::malformed || found.result == outcome::non_finite,
              "a payload is refused for one of two reasons");
    return;
  }
  if (const auto& entries = found.sparse) {
    const auto& indices = entries->indices;
    invariant(indices.size() == entries->values.size() && indices.size() <= given.entries_max,
              "there are at most k entries");
    invariant(std::ranges::adjacent_find(indices, std::greater_equal{}) == indices.end() &&
                  (indices.empty() || indices.back() < given.size),
              "the indices rise, within the vector");
  }
  const auto whole = found.to_dense({});
  invariant(whole.size() == given.decoded_size, "the vector has the codec's size");
  invariant(are_finite(found.sparse ? found.sparse->values : whole.values()), "it is finite");
}

void check_step_settings(const trained_tensors& parts, const tensor& numbers) {
  const auto how = step_settings::decode(numbers, parts);
  if (!how)
    return;
  invariant(bytes_of(how->encode()) == bytes_of(numbers), "a recipe survives a round trip");
  invariant(numbers.size_bytes() <= step_settings::bytes_max(parts), "it is within its limit");
  for (const auto& part : how->segments(parts, 6, 0))
    invariant(are_finite(std::array{part.lr_factor, part.weight_decay}), "its rates are finite");
  for (const auto& group : how->by_tensor(parts))
    for (const double value : {group.momentum, group.dampening, group.beta2, group.eps})
      invariant(value >= 0 && std::isfinite(static_cast<float>(value)), "so are its settings");
}

/// After the codecs come recipes with 0, 1 and 2 groups.
constexpr size_t recipe_cases = 3;

void run_sparse(std::string_view input) {
  const auto& cases = codec_cases();
  const size_t chosen = take_choice(input, cases.size() + recipe_cases);
  const auto type = static_cast<dtype>(take_choice(input, 3));
  auto payload = tensor::uninitialized(input.size() / size_of(type), {}, type);
  std::copy_n(input.begin(), payload.size_bytes(), payload.mutable_data<char>());
  if (chosen < cases.size())
    check_payload(cases[chosen], payload);
  else
    check_step_settings(some_tensors(chosen - cases.size()), payload);
}

std::vector<std::string> sparse_seeds() {
  std::vector<std::string> seeds;
  const auto add = [&](const tensor& payload) {
    const auto type = static_cast<size_t>(payload.type());
    seeds.push_back(with_choice(seeds.size(), with_choice(type, bytes_of(payload))));
  };
  for (const auto& next : codec_cases())
    add(next.coder->encode(some_values(next.size)));
  for (size_t groups = 0; groups < recipe_cases; ++groups)
    add(step_settings{std::vector(groups, group_settings{.lr = 0.1, .momentum = 0.9}), {0, 2}}
            .encode());
  return seeds;
}

} // namespace

const target sparse{run_sparse, sparse_seeds};

} // namespace starling::fuzz
