#include <utility>

#include <starling/actors/faults/liar.hpp>
#include <starling/actors/protocol/serialization.hpp>

namespace starling {
namespace {

/// Far enough for the batches of an estimate to be unrelated.
constexpr int64_t batch_stride = 1'000'003;

bool carries_values(const packet& message) {
  bool has_tensor = false;
  for_each_tensor(message, [&](const tensor& /*values*/) { has_tensor = true; });
  return has_tensor;
}

uint64_t seed_for(const attack_surface& known, member who, int64_t step) {
  return random_stream(known.seed, "attack on " + to_string(who), static_cast<uint64_t>(step))
      .bits();
}

/// `payloads.own` and `payloads.honest` are encoded, as is the result. A sketch is forged as a
/// table.
tensor forged_payload(const fault& plan, const attack_surface& known, const compression& codecs,
                      const attack::input& payloads) {
  const auto where = payloads.own.where();
  const auto seen = [&](const tensor& payload) {
    const auto values = codecs.upload->decode(payload, where);
    return values.result == outcome::accepted
               ? values.to_dense(where)
               : kernels::scaled(NAN, tensor::zeros(codecs.gradient_size, where));
  };
  const auto own = seen(payloads.own);
  std::vector<tensor> rows(payloads.honest.size());
  std::ranges::transform(payloads.honest, rows.begin(), seen);
  auto forged = plan.lie.forge(
      {.own = own,
       .first = payloads.first,
       .honest = rows.empty() ? std::span(&own, 1) : rows,
       .server_rule = &known.aggregation.rule(),
       .faulty = known.aggregation.faulty(),
       .copies = static_cast<int>(plan.targets.size()) - count_of(role::server, plan.targets),
       .seed = payloads.seed});
  return codecs.sketch ? forged : codecs.upload->encode(forged);
}

} // namespace

tensor forged_gradient(const fault& plan, const attack_surface& known, const push& own,
                       std::span<const tensor> honest) {
  return forged_payload(
      plan, known, own.stream ? known.streamed.at(own.stream->fragment) : known.filter.codecs(),
      {.own = own.gradient, .honest = honest, .seed = seed_for(known, own.head.from, own.seq)});
}

liar::liar(std::shared_ptr<const fault> plan, attack_surface known,
           std::shared_ptr<accomplice> helper)
    : plan_(std::move(plan)),
      known_(std::move(known)),
      accomplice_(known_.has_fragments ? nullptr : std::move(helper)) {
  if (plan_->lie.needs_honest() && !accomplice_ && known_.sends_gradients)
    carries_.resize(std::max(known_.aggregation.faulty(), count_of(role::worker, plan_->targets)));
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
  if (!studied_ || result.id != studied_->id) {
    forge(result);
    return std::nullopt;
  }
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
  forge(result);
  return std::nullopt;
}

void liar::forge(contribution& result) const {
  if (!known_.has_fragments || result.gradient.empty() || plan_->lie.is_silent())
    return;
  push own{.seq = static_cast<int64_t>(result.id)};
  // A streaming loop hands in the change of one fragment.
  const auto found =
      std::ranges::find(known_.streamed, result.gradient.size(), &compression::gradient_size);
  if (found != known_.streamed.end())
    own.stream = {.fragment = static_cast<uint8_t>(found - known_.streamed.begin())};
  const auto& codec = *(own.stream ? *found : known_.filter.codecs()).upload;
  const auto where = result.gradient.where();
  own.gradient = codec.encode(result.gradient);
  const auto forged = codec.decode(forged_gradient(*plan_, known_, own, estimates_), where);
  result.gradient = forged.result == outcome::accepted ? forged.to_dense(where)
                                                       : kernels::scaled(NAN, result.gradient);
  result.is_as_announced = false;
}

void liar::overhear(const packet& message) {
  const auto from = head_of(message).from;
  if (!plan_->lie.needs_honest() || plan_->targets.contains(from))
    return;
  if (const auto* theirs = std::get_if<peer_values>(&message); theirs && !theirs->values.empty())
    overheard_[theirs->what][from.rank] = theirs->values;
}

std::optional<packet> liar::distort(packet message, const tensor& first) {
  if (auto* up = std::get_if<push>(&message))
    return distort(std::move(*up));
  if (plan_->lie.is_silent()) {
    // It hides what it withholds, or it would be dropped as stalled and could hold up nobody.
    if (auto* status = std::get_if<transfer_status>(&message))
      status->awaited = 0;
    if (carries_values(message) && !std::holds_alternative<state_reply>(message))
      return std::nullopt;
  }
  const auto head = head_of(message);
  const auto forge_whole = [&](tensor& values, int64_t step) {
    if (!values.empty())
      values = forged_model(values, first, step, head.to);
  };
  using enum peer_values::content;
  if (auto* down = std::get_if<model>(&message); down && down->base != 0)
    forge_change(*down, first);
  else if (down != nullptr)
    forge_whole(down->values.parameters, down->seq);
  else if (auto* across = std::get_if<starling::share>(&message))
    forge_whole(across->values.parameters, across->step);
  else if (auto* posted = std::get_if<peer_values>(&message))
    forge_for_peer(posted->values, posted->what, head, posted->step, first);
  else if (auto* answer = std::get_if<snapshot>(&message))
    forge_for_peer(answer->values, seed, head, answer->id, first);
  else if (auto* account = std::get_if<peer_report>(&message))
    forge_for_peer(account->values.parameters, seed, head, account->step, first);
  return message;
}

void liar::forge_for_peer(tensor& values, peer_values::content what, const envelope& head,
                          int64_t step, const tensor& first) {
  if (values.empty())
    return;
  const bool equivocates = plan_->lie.equivocates();
  if (std::exchange(last_own_, values).data() != values.data() || equivocates) {
    std::vector<tensor> honest;
    for (const auto& [sender, theirs] : overheard_[what])
      honest.push_back(theirs);
    // Only a share is ever compressed.
    last_forged_ =
        forged_payload(*plan_, known_,
                       what == peer_values::content::share ? known_.filter.codecs()
                                                           : compression({}, values.size()),
                       {.own = values,
                        .first = first.empty() ? values : first,
                        .honest = honest,
                        .seed = seed_for(known_, equivocates ? head.to : head.from, step)});
  }
  values = last_forged_;
}

std::optional<packet> liar::distort(push message) {
  if (plan_->lie.is_silent())
    return std::nullopt;
  message.version = plan_->claimed_version.value_or(message.version);
  if (known_.has_fragments || (message.stream && message.stream->steps == 0))
    return message;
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
