#pragma once

#include <optional>
#include <span>
#include <vector>

#include <caf/deserializer.hpp>
#include <caf/error.hpp>
#include <caf/fwd.hpp>
#include <caf/meta/type_name.hpp>
#include <caf/serializer.hpp>

#include <starling/actors/protocol/messages.hpp>

// The messages as CAF types.

namespace starling {

caf::error inspect(caf::serializer& sink, tensor& values);
caf::error inspect(caf::deserializer& source, tensor& values);
caf::error inspect(caf::serializer& sink, exact_double& number);
caf::error inspect(caf::deserializer& source, exact_double& number);
std::string to_string(exact_double number);

template <class Inspector>
Inspector::result_type inspect(Inspector& f, envelope& x) {
  return f(x.from.kind, x.from.rank, x.to.kind, x.to.rank, x.incarnation, x.bytes_sent, x.epoch);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, buffer_set& x) {
  return f(x.reals, x.integers);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, model& x) {
  return f(caf::meta::type_name("model"), x.head, x.seq, x.version, x.values.parameters,
           x.values.buffers, x.worker_momentum, x.continues, x.turn, x.kept_seq, x.checkpoint,
           x.serial, x.base, x.mask, x.mask_step, x.wants_score);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, push& x) {
  return f(caf::meta::type_name("push"), x.head, x.server_incarnation, x.seq, x.version, x.gradient,
           x.buffers, x.examples, x.loss, x.held, x.settings);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, verdict& x) {
  return f(caf::meta::type_name("verdict"), x.head, x.seq, x.result, x.model_seq, x.kept_seq);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, pull& x) {
  return f(caf::meta::type_name("pull"), x.head, x.seq, x.lacks_model, x.held);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, heartbeat& x) {
  return f(caf::meta::type_name("heartbeat"), x.head, x.version, x.is_served, x.checkpoint,
           x.can_score);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, stop& x) {
  return f(caf::meta::type_name("stop"), x.head, x.status, x.reason);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, leave& x) {
  return f(caf::meta::type_name("leave"), x.head, x.status, x.reason, x.has_quit);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, replica& x) {
  return f(caf::meta::type_name("replica"), x.head, x.seq, x.state.tensors());
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, share& x) {
  return f(caf::meta::type_name("share"), x.head, x.what, x.step, x.examples, x.values.parameters,
           x.values.buffers);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, beacon& x) {
  return f(caf::meta::type_name("beacon"), x.head, x.number, x.knows, x.phase, x.ready, x.anchor,
           x.sent, x.is_late, x.model_request, x.is_mending, x.is_bridge, x.step, x.age);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, transfer& x) {
  return f(caf::meta::type_name("transfer"), x.head, x.receiver, x.seq, x.oldest, x.what, x.step,
           x.tag, x.weight, x.values, x.counts, x.age);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, transfer_ack& x) {
  return f(caf::meta::type_name("transfer_ack"), x.head, x.receiver, x.received, x.consumed,
           x.answers, x.asks);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, invitation& x) {
  return f(caf::meta::type_name("invitation"), x.head, x.says, x.id);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, snapshot& x) {
  return f(caf::meta::type_name("snapshot"), x.head, x.id, x.values, x.counts, x.age);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, peer_counters& x) {
  return std::apply([&](auto... field) { return f(x.*field...); }, counter_fields);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, peer_report& x) {
  return f(caf::meta::type_name("peer_report"), x.head, x.mark, x.step, x.values.parameters,
           x.values.buffers, x.weight, x.loss, x.counters, x.has_retired, x.is_interrupted,
           x.had_gossip_off, x.age, x.buffers_age);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, roll_call& x) {
  return f(caf::meta::type_name("roll_call"), x.head, x.is_answer, x.asks, x.has, x.is_interrupted);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, state_request& x) {
  return f(caf::meta::type_name("inquiry"), x.head, x.is_final, x.seen);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, state_reply& x) {
  return f(caf::meta::type_name("parcel"), x.head, x.is_final, x.serial, x.step, x.wants_score,
           x.values.parameters, x.values.buffers);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, metric& x) {
  return f(x.name, x.value);
}

template <class Inspector>
Inspector::result_type inspect(Inspector& f, user_metrics& x) {
  return f(caf::meta::type_name("remark"), x.head, x.number, x.content.step, x.content.is_score,
           x.content.metrics);
}

/// Lets CAF serialise the messages inside a `caf::message`. Starling's own wire does not need it.
void register_message_types(caf::actor_system_config& config);

/// Appends the message's type and its CAF serialisation to `bytes`.
void encode(packet message, std::vector<char>& bytes);

/// The inverse, or nothing unless `bytes` are exactly one message. It allocates no more than their
/// size, whatever lengths they claim.
std::optional<packet> decode(std::span<const char> bytes);

/// How many bytes `encode` would append, without copying any tensor.
size_t encoded_size(packet message);

} // namespace starling
