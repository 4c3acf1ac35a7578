#include <starling/actors/algorithms/optimizers/server_step.hpp>

namespace starling {

std::optional<tensor> server_step(optimizer& stepper, const training_settings& settings,
                                  const compression& codecs, const tensor& parameters,
                                  const aggregate& result, double lr) {
  lr = result.how.groups.empty() ? lr : 1; // Each segment has its group's rate.
  auto segments =
      result.how.segments(settings.parts, parameters.size(), settings.optimizer.weight_decay);
  if (settings.compressed.decays_at_worker)
    for (auto& part : segments)
      part.weight_decay = 0;
  stepper.tune(result.how.by_tensor(settings.parts));
  kernels::update update{.theta = parameters,
                         .gradient = result.gradient,
                         .segments = segments,
                         .lr = lr,
                         .scale = static_cast<float>(result.scale),
                         .lag = result.lag};
  if (const auto& clip = settings.optimizer.clip)
    update.gradient_factor = codecs.clip_factor(
        result.sparse ? tensor::of(result.sparse->values) : result.gradient, *clip);
  if (result.sparse && stepper.keeps_steps_sparse())
    return kernels::plus(update.theta,
                         static_cast<float>(-lr) * update.scale * update.gradient_factor,
                         paced(*result.sparse, segments));
  if (result.sparse) // The step touches every weight anyway.
    update.gradient = kernels::to_dense(*result.sparse, update.theta.where());
  return stepper.step(update);
}

} // namespace starling
