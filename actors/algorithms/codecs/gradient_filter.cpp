#include <vector>

#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {

namespace {

float rescaling(const carry& before, const gradient_filter::input& given) {
  return before.examples > 0 && given.examples > 0
             ? static_cast<float>(static_cast<double>(before.examples) /
                                  static_cast<double>(given.examples))
             : 1.0F;
}

} // namespace

gradient_filter::gradient_filter(config::worker_table keys, const compression::settings& settings,
                                 size_t parameters)
    : keys_(std::move(keys)),
      codecs_(settings, parameters),
      decay_(settings.worker_decay),
      keeps_residual_(settings.keys.keeps_residual),
      is_residual_fading_(settings.keys.kind == config::codec_kind::sparseloco) {
  if (const auto kind = settings.keys.kind;
      keeps_residual_ && kind != config::codec_kind::none && fragment_codec::exists_for(kind))
    packer_.emplace(kind, static_cast<size_t>(settings.keys.block_size));
}

// SparseLoCo's residual stands in for an outer momentum, and fades as that would. The paper's 0.95
// overshoots on small models, as a momentum of 0.9 does.
float gradient_filter::residual_factor(const carry& before, const input& given) const {
  return is_residual_fading_ ? 0.8F : rescaling(before, given);
}

tensor gradient_filter::direction(const carry& before, const input& given) const {
  const auto& gradient = given.gradient;
  const bool clips = keys_.clip && !codecs_.sketch;
  const float clip = clips ? kernels::clip_factor(gradient, *keys_.clip) : 1.0F;
  const auto share = static_cast<float>(1 - keys_.dampening);
  const bool decays_by_part =
      std::ranges::any_of(given.decay, [](const auto& part) { return part.weight_decay != 0; });
  if (clip * share == 1 && decay_ == 0 && !decays_by_part && keys_.momentum == 0)
    return gradient;
  std::vector<kernels::term> terms{{.factor = clip * share, .values = gradient}};
  if (decays_by_part)
    terms.push_back({share, decay_of(given.parameters.to(gradient.where()), given.decay)});
  else if (decay_ != 0)
    terms.push_back({.factor = decay_ * share, .values = given.parameters.to(gradient.where())});
  if (!before.momentum.empty())
    terms.push_back({.factor = static_cast<float>(keys_.momentum) * rescaling(before, given),
                     .values = before.momentum.to(gradient.where())});
  return kernels::weighted_sum(terms);
}

/// With error feedback, a new tensor.
tensor gradient_filter::with_residual(const tensor& direction, const carry& before,
                                      const input& given) const {
  if (!keeps_residual_)
    return direction;
  std::vector<kernels::term> terms{{.factor = 1, .values = direction}};
  if (!before.residual.empty())
    terms.push_back({residual_factor(before, given), before.residual.to(direction.where())});
  return kernels::weighted_sum(terms);
}

gradient_filter::result gradient_filter::apply(const carry& before, const input& given) const {
  const auto where = given.gradient.where();
  auto wanted = direction(before, given);
  carry after{.momentum = keys_.momentum != 0 ? wanted : tensor(), .examples = given.examples};
  if (packer_) {
    kernels::feedback error{before.residual, rescaling(before, given), given.room};
    auto payload = packer_->encode(wanted, &error);
    after.residual = std::move(error.left);
    if (payload.empty())
      after = kernels::all_finite(given.gradient) ? carry{} : before;
    return {.payload = std::move(payload), .after = std::move(after)};
  }
  wanted = with_residual(wanted, before, given);
  auto payload = codecs_.upload->encode(wanted);
  if (keys_.clip && codecs_.sketch && !payload.empty())
    payload = kernels::scaled(codecs_.clip_factor(payload, *keys_.clip), payload);
  if (!keeps_residual_ && keys_.momentum == 0)
    return {.payload = std::move(payload)};

  const auto sent = codecs_.upload->decode(payload, where);
  if (sent.result != outcome::accepted)
    return {.payload = std::move(payload),
            .after = keeps_residual_ && kernels::all_finite(given.gradient) ? carry{} : before};
  if (sent.sparse && !after.momentum.empty())
    kernels::clear(after.momentum, sent.sparse->indices);
  if (keeps_residual_ && sent.sparse) // In place, since no pass over all of it is needed.
    kernels::add(after.residual = wanted, -1, *sent.sparse);
  else if (keeps_residual_)
    after.residual = sent.added_to(wanted, -1);
  return {.payload = std::move(payload), .after = std::move(after)};
}

void gradient_filter::take_back(carry& state, const tensor& payload) const {
  if (const auto sent = codecs_.upload->decode(payload, state.residual.where());
      sent.result == outcome::accepted && !state.residual.empty())
    state.residual = sent.added_to(state.residual);
}

} // namespace starling
