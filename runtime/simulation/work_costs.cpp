#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/simulation/work_costs.hpp>

namespace starling {
namespace {

// Nanoseconds for each value, rounded from `starling bench` on one core.
constexpr double to_add = 0.3;
constexpr double to_step = 0.6;
constexpr double to_pack = 0.6;
constexpr double to_select = 1.5;
constexpr double to_sketch = 25;
/// For each byte that the kernel passes to a node.
constexpr double to_receive = 0.2;

double to_encode(config::codec_kind kind) {
  using enum config::codec_kind;
  if (kind == none || kind == sketch)
    return kind == none ? 0 : to_sketch;
  return fragment_codec::exists_for(kind) || kind == sign ? to_pack : to_select;
}

duration nanoseconds(double count) {
  return std::chrono::duration_cast<duration>(std::chrono::duration<double, std::nano>(count));
}

} // namespace

work_costs::work_costs(const plan& run) {
  const auto& cluster = run.cluster;
  const auto& keys = cluster.compression;
  const auto values = static_cast<double>(sizes_of(run.tensors).parameters);
  const auto codecs = run.codecs();
  const int gradients =
      run.gossip ? 1 : run.training.make_rule()->gradients_per_update(cluster.trainers());
  const double step =
      to_step + to_encode(keys.download) + (keys.selects_at_server() ? to_encode(keys.kind) : 0);
  // Under fragments a worker takes the step too.
  batch_ = nanoseconds(
      values * (to_encode(keys.kind) + (run.training.exchange.has_fragments ? to_step : 0)) /
      static_cast<double>(cluster.worker.local_steps));
  const double in_message =
      values / static_cast<double>(run.training.streaming ? run.training.streaming->count() : 1);
  push_ = nanoseconds(in_message *
                      ((run.training.exchange.has_fragments ? 0 : to_add) + step / gradients));
  change_ = nanoseconds(in_message * to_add);
  values_per_byte_up_ = values / static_cast<double>(codecs.upload->usual_bytes());
  values_per_byte_down_ = codecs.download
                              ? values / static_cast<double>(codecs.download->usual_bytes())
                              : 1.0 / sizeof(float);
}

duration work_costs::of(const packet& message, bool has_travelled) const {
  const auto bytes = static_cast<double>(tensor_bytes(message));
  const auto receiving = nanoseconds(has_travelled ? bytes * to_receive : 0);
  if (std::holds_alternative<push>(message))
    return receiving + push_;
  if (const auto* job = std::get_if<model>(&message))
    return receiving + (job->base != 0 ? change_ : duration{});
  const auto* part = std::get_if<fragment>(&message);
  const double values = part == nullptr
                            ? bytes / sizeof(float)
                            : bytes * (part->is_mean ? values_per_byte_down_ : values_per_byte_up_);
  return receiving + nanoseconds(values * to_add);
}

} // namespace starling
