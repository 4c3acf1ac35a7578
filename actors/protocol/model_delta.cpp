#include <array>

#include <starling/actors/protocol/model_delta.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling {
namespace {

/// A model that was asked for again may yet arrive.
constexpr size_t offers_max = 2;

/// Empty if the payload is not sound. An exact change has the new values, since adding a difference
/// would round.
tensor changed(const tensor& base, const tensor& payload, const shared_codec& lossy) {
  const auto change = lossy ? lossy->decode(payload, base.where())
                            : decode_sparse(payload, base.size(), base.size());
  if (change.result != outcome::accepted)
    return {};
  if (lossy)
    return change.added_to(base);
  auto result = kernels::scaled(1, base);
  kernels::assign(result, *change.sparse);
  return result;
}

} // namespace

bool model_copy::follow(model& message, const compression& codecs, size_t size) {
  auto& values = message.values.parameters;
  if (message.base != 0 && message.base != serial)
    return false;
  auto whole = message.base == 0 ? values : changed(parameters, values, codecs.download);
  if (whole.size() != size || whole.type() != dtype::float32)
    return false;
  values = std::move(whole);
  serial = message.serial;
  parameters = serial != 0 ? values : tensor();
  return true;
}

void copy_tracker::offer(model_copy next) {
  if (offered_.size() == offers_max)
    offered_.pop_front();
  offered_.push_back(std::move(next));
  is_waiting_ = true;
}

void copy_tracker::acknowledge(int64_t serial) {
  if (const auto taken = std::ranges::find(offered_, serial, &model_copy::serial);
      taken != offered_.end()) {
    acknowledged_ = std::move(*taken);
    offered_.clear();
    is_waiting_ = false;
  } else if (serial == 0 || serial > acknowledged_.serial) { // Any other is old news.
    acknowledged_ = {};
  }
}

change_maker::change change_maker::work_out(const tensor& from, const tensor& to) const {
  change next{.from = from, .to = to, .result = to};
  if (lossy_) {
    next.payload =
        lossy_->encode(kernels::weighted_sum(std::array<kernels::term, 2>{{{1, to}, {-1, from}}}));
    if (!next.payload.empty())
      next.result = changed(from, next.payload, lossy_);
  } else if (const auto entries = kernels::changes(from, to, to.size_bytes() / 5)) {
    // Each takes 5 bytes or more, so more of them could not be worth it.
    if (auto bytes = encode_sparse(*entries, {}); bytes.size() < to.size_bytes())
      next.payload = std::move(bytes);
  }
  return next;
}

model_copy change_maker::shrink(model& message, const model_copy& base) {
  auto& values = message.values.parameters;
  message.serial = ++serial_;
  if (base.serial == 0)
    return {.serial = serial_, .parameters = values};
  if (last_.from.data() != base.parameters.data() || last_.to.data() != values.data())
    last_ = work_out(base.parameters, values);
  if (!last_.payload.empty()) {
    message.base = base.serial;
    values = last_.payload;
  }
  return {.serial = serial_, .parameters = last_.result};
}

} // namespace starling
