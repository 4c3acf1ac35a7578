#include <cmath>

#include <starling/runtime/node/plan/forecast.hpp>

namespace starling {
namespace {

/// The seconds of an exchange of the whole model.
struct traffic {
  double in_all = 0;      ///< Up and then down.
  double busiest_way = 0; ///< If the two overlap.
  double latency = 0;     ///< Of each exchange.
};

traffic traffic_of(const plan& run, const machine_speeds& speeds) {
  const double workers = std::min(run.cluster.workers_asked(), run.cluster.workers());
  const double up =
      static_cast<double>(run.codecs().upload->usual_bytes()) / speeds.bytes_per_second;
  const double down = static_cast<double>(download_bytes(run).first) / speeds.bytes_per_second;
  const double trip = seconds_in(speeds.round_trip);
  if (!run.training.lets_workers_own() || !run.training.exchange.has_fragments)
    return {workers * (up + down), workers * std::max(up, down), trip};
  // To the owners, to the receivers, to the server and back. A server that steps is a receiver.
  const double others = (workers - 1) / workers;
  const double seconds =
      up * others + down * (run.training.site == update_site::server ? 1 : others);
  return {seconds, seconds, 2 * trip};
}

} // namespace

std::pair<size_t, bool> download_bytes(const plan& run) {
  const auto& settings = run.training.compressed;
  const auto codecs = run.codecs();
  const size_t size = sizes_of(run.tensors).parameters;
  if (codecs.download)
    return {codecs.download->usual_bytes(), false};
  const auto& keys = settings.keys;
  const auto stepper = run.training.make_rule()->make_optimizer(run.cluster.optimizer);
  if (!settings.sends_changes || !(keys.selects_at_server() || stepper->keeps_steps_sparse()))
    return {size * sizeof(float), settings.sends_changes};
  // Between two models for a worker, every worker has its turn.
  const int workers = run.cluster.workers();
  const int gradients = run.training.make_rule()->gradients_per_update(workers);
  const int choices = keys.selects_at_server() ? (workers + gradients - 1) / gradients : workers;
  const size_t changed = std::min(size, codecs.k * static_cast<size_t>(choices));
  return {std::min(size * sizeof(float), usual_sparse_bytes(size, changed, {})), choices > 1};
}

forecast forecast_of(const plan& run, const machine_speeds& speeds) {
  const auto link = traffic_of(run, speeds);
  const double step = seconds_in(speeds.step_time);
  auto steps = static_cast<double>(run.cluster.worker.local_steps);
  double round = steps * step + link.in_all + link.latency;
  if (const auto& stream = run.training.streaming) {
    const auto count = static_cast<double>(stream->count());
    const bool is_one_at_a_time = run.training.exchange.has_fragments;
    const double transit = link.in_all / count + link.latency;
    const double shortest =
        std::max(link.busiest_way, is_one_at_a_time ? count * transit : transit);
    if (!stream->local_steps) {
      // A fragment leaves between two steps.
      const double turn = std::ceil(transit / step) /
                          (is_one_at_a_time ? 1.0 : static_cast<double>(stream->window()));
      steps = std::min<double>(std::max(count * std::max(1.0, turn), std::ceil(shortest / step)),
                               stream_settings::auto_steps_max);
    }
    round = std::max(steps * step, shortest);
    if (const auto& delay = stream->keys.delay) {
      // Fragments that are under way together wait together.
      const auto allowed = static_cast<double>(*delay);
      const double waits = count / std::max(1.0, std::ceil(allowed * count / steps));
      round = std::max(shortest, steps * step + waits * std::max(0.0, transit - allowed * step));
    }
  }
  return {steps * step / round, std::llround(steps),
          std::chrono::duration_cast<duration>(std::chrono::duration<double>(round))};
}

} // namespace starling
