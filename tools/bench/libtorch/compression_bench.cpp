#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>

#include <starling/actors/algorithms/codecs/codec.hpp>
#include <starling/actors/algorithms/codecs/sparseloco.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/runtime/training/models/module_binding.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

at::Tensor largest_of(const at::Tensor& values, int64_t k) {
  return std::get<1>(values.abs().topk(k, 0, true, /*sorted=*/false));
}

duel time_true_topk(const options& given, device where, const at::Tensor& gradient, int64_t k) {
  const auto theta = gradient.clone();
  const auto velocity = gradient.clone();
  const auto error = gradient.clone();
  const auto step = [&] {
    error.add_(velocity.mul_(0.9).add_(gradient));
    const auto chosen = largest_of(error, k);
    theta.index_add_(0, chosen, error.index_select(0, chosen), -0.01);
    error.index_fill_(0, chosen, 0);
    velocity.index_fill_(0, chosen, 0);
    (void)theta[0].item(); // Waits for a GPU.
  };
  return {
      .pytorch = race({{"PyTorch's true_topk step", step}}, few_rounds).front(),
      .starling =
          race({server_step(given, where, "Starling's true_topk step",
                            {"compression={kind='true_topk', k=0.01}", "optimizer.momentum=0.9"})})
              .front()};
}

std::vector<timing> time_inputs(const at::Tensor& random, device where, size_t k) {
  const auto places = at::arange(random.numel(), random.options().dtype(at::kLong));
  const auto rising = std::get<0>(random.abs().sort());
  const std::vector<std::pair<std::string, at::Tensor>> inputs{
      {"random", random},
      {"all equal", random.clone().fill_(1)},
      {"rising", rising},
      {"falling", rising.flip(0)},
      {"95% zero", random.mul(places.remainder(20).eq(7))},
      {"99.9% zero", random.mul(places.remainder(1000).eq(7))},
      {"three values", random.clamp(-2, 2).round()}};
  std::vector<contender> contenders;
  contenders.reserve(inputs.size());
  for (const auto& [name, values] : inputs)
    contenders.push_back(
        {"top-k, " + name, [k, flat = flat_copy(values, where)] { kernels::top_k(flat, k); }});
  return race(contenders);
}

std::vector<timing> time_codecs(const tensor& values, size_t k) {
  using enum kernels::number_type;
  const size_t size = values.size();
  const kernels::sketch_shape shape{
      .size = size, .rows = 5, .columns = static_cast<uint32_t>(2 * k)};
  constexpr size_t row_size = 1024;
  const auto sparseloco = make_sparseloco_codec(
      std::array<slice, 2>{
          {{.size = size - size % row_size, .row_size = row_size}, {.size = size % row_size}}},
      1.0 / 32);
  const std::vector<std::pair<std::string, shared_codec>> codecs{
      {"bf16", make_rounding_codec(size, {bf16})}, {"fp16", make_rounding_codec(size, {fp16})},
      {"int8", make_rounding_codec(size, {int8})}, {"int4", make_rounding_codec(size, {int4})},
      {"sign", make_rounding_codec(size, {sign})}, {"top-k", make_top_k_codec(size, k, {})},
      {"sketch", make_sketch_codec(shape)},        {"sparseloco", sparseloco}};
  std::vector<contender> contenders;
  contenders.reserve(codecs.size());
  for (const auto& [name, coder] : codecs)
    contenders.push_back({name + ", there and back", [&, coder = coder] {
                            const auto back = coder->decode(coder->encode(values), values.where());
                            if (!back.sparse && back.dense.size() != size)
                              kernels::estimates(back.dense, shape);
                          }});
  contenders.push_back({"int4, one way", [&] { encode_dense(values, {int4}); }});
  contenders.push_back({"sparseloco, one way", [&] { sparseloco->encode(values); }});
  contenders.push_back({"reading the values", [&] { kernels::all_finite(values); }});
  return race(contenders, few_rounds);
}

} // namespace

compression_timings time_compression(const options& given) {
  const auto where = device_for(given);
  const auto random = at::randn({given.parameters}, to_torch(where));
  const auto flat = flat_copy(random, where);
  const int64_t k = std::max<int64_t>(1, given.parameters / 100);
  const auto magnitudes = random.abs(); // Outside the race, in PyTorch's favour.
  const auto pytorch = [&] { (void)std::get<0>(magnitudes.topk(k, 0, true, false))[0].item(); };
  const duel top_k{
      .pytorch = race({{"PyTorch's top-k", pytorch}}, few_rounds).front(),
      .starling = race({{"Starling's top-k", [&] { kernels::top_k(flat, k); }}}).front()};
  return {.duels = {top_k, time_true_topk(given, where, random, k)},
          .inputs = time_inputs(random, where, k),
          .codecs = time_codecs(flat, k)};
}

} // namespace starling::bench
