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
  return plan.lie.forge({.own = own.gradient,
                         .honest = honest.empty() ? std::span(&own.gradient, 1) : honest,
                         .defence = &known.guard.rule(),
                         .faulty = known.guard.faulty(),
                         .copies = count_of(role::worker, plan.targets),
                         .seed = seed_for(known, own.head.from, own.seq)});
}

liar::liar(std::shared_ptr<const fault> plan, attack_surface known,
           std::shared_ptr<accomplice> helper)
    : plan_(std::move(plan)), known_(std::move(known)), accomplice_(std::move(helper)) {
  if (plan_->lie.needs_honest() && !accomplice_)
    filters_.resize(std::max(known_.guard.faulty(), count_of(role::worker, plan_->targets)),
                    gradient_filter(known_.filter));
}

assignment liar::corrupt(assignment work) {
  work.flips_labels = plan_->lie.flips_labels();
  if (!filters_.empty()) {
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
  estimates_.push_back(filters_.at(estimates_.size()).apply(result.gradient));
  if (estimates_.size() < filters_.size()) {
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
  if (!values.empty())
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
