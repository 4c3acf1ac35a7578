#include <utility>

#include <starling/actors/faults/liar.hpp>

namespace starling {
namespace {

/// Far enough for the batches of an estimate to be unrelated.
constexpr int64_t batch_stride = 1'000'003;

uint64_t seed_for(const attack_surface& known, member who, int64_t step) {
  return random_stream(known.seed, "attack on " + to_string(who), static_cast<uint64_t>(step))
      .bits();
}

} // namespace

tensor forged_gradient(const fault& plan, const attack_surface& known, const push& own,
                       std::span<const tensor> honest) {
  const auto& codecs = known.filter.codecs();
  const auto where = own.gradient.where();
  const auto seen = [&](const tensor& payload) {
    const auto values = codecs.upload->decode(payload, where);
    return values.result == outcome::accepted
               ? values.to_dense(where)
               : kernels::scaled(NAN, tensor::zeros(codecs.gradient_size, where));
  };
  const auto own_row = seen(own.gradient);
  std::vector<tensor> rows(honest.size());
  std::ranges::transform(honest, rows.begin(), seen);
  auto forged = plan.lie.forge({.own = own_row,
                                .honest = rows.empty() ? std::span(&own_row, 1) : rows,
                                .defence = &known.guard.rule(),
                                .faulty = known.guard.faulty(),
                                .copies = count_of(role::worker, plan.targets),
                                .seed = seed_for(known, own.head.from, own.seq)});
  return codecs.sketch ? forged : codecs.upload->encode(forged);
}

liar::liar(std::shared_ptr<const fault> plan, attack_surface known,
           std::shared_ptr<accomplice> helper)
    : plan_(std::move(plan)), known_(std::move(known)), accomplice_(std::move(helper)) {
  // Single gradients would say nothing of the honest workers' changes.
  if (plan_->lie.needs_honest() && !accomplice_ && !known_.has_local_steps)
    carries_.resize(std::max(known_.guard.faulty(), count_of(role::worker, plan_->targets)));
}

assignment liar::corrupt(assignment work) {
  work.flips_labels = plan_->lie.flips_labels();
  if (!carries_.empty()) {
    studied_ = work;
    estimates_.clear();
  }
  return work;
}

std::optional<assignment> liar::study(contribution& result) {
  if (!studied_ || result.id != studied_->id)
    return std::nullopt;
  if (estimates_.empty())
    own_ = result;
  auto& state = carries_.at(estimates_.size());
  auto estimate =
      known_.filter.apply(state, {result.gradient, studied_->values.parameters, result.examples});
  state = std::move(estimate.after);
  estimates_.push_back(std::move(estimate.payload));
  if (estimates_.size() < carries_.size()) {
    studied_->batch += batch_stride;
    return studied_;
  }
  studied_.reset();
  result = std::exchange(own_, {});
  return std::nullopt;
}

std::optional<packet> liar::distort(packet message, const tensor& first) {
  if (auto* up = std::get_if<push>(&message))
    return distort(std::move(*up));
  auto* down = std::get_if<model>(&message);
  auto* across = std::get_if<share>(&message);
  if (down == nullptr && across == nullptr)
    return message;
  if (plan_->lie.is_silent())
    return std::nullopt;
  auto& values = (down != nullptr ? down->values : across->values).parameters;
  if (down != nullptr && down->base != 0)
    forge_change(*down, first);
  else if (!values.empty())
    values = forged_model(values, first, down != nullptr ? down->seq : across->step,
                          head_of(message).to);
  return message;
}

std::optional<packet> liar::distort(push message) {
  if (plan_->lie.is_silent())
    return std::nullopt;
  message.version = plan_->claimed_version.value_or(message.version);
  if (plan_->lie.needs_honest() && accomplice_) {
    accomplice_->conspire(std::move(message), plan_);
    return std::nullopt;
  }
  if (std::exchange(last_own_, message.gradient).data() != message.gradient.data())
    last_forged_ = forged_gradient(*plan_, known_, message, estimates_);
  message.gradient = last_forged_;
  return message;
}

/// The server's model is not known here, so it is the change that is forged.
void liar::forge_change(model& message, const tensor& first) {
  const auto& lossy = known_.filter.codecs().download;
  auto& values = message.values.parameters;
  const auto change =
      lossy ? lossy->decode(values, {}) : decode_sparse(values, first.size(), first.size());
  values = forged_model(change.to_dense({}), first, message.seq, message.head.to);
  if (lossy)
    values = lossy->encode(values);
  else
    message.base = 0;
}

tensor liar::forged_model(const tensor& own, const tensor& first, int64_t step, member receiver) {
  const auto& lie = plan_->lie;
  if (std::exchange(last_own_, own).data() != own.data() || lie.equivocates())
    last_forged_ =
        lie.forge({.own = own,
                   .first = first.empty() ? own : first,
                   .seed = seed_for(known_, lie.equivocates() ? receiver : member{}, step)});
  return last_forged_;
}

} // namespace starling
