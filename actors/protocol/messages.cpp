#include <starling/actors/protocol/messages.hpp>

namespace starling {

std::string_view name_of(outcome result) {
  constexpr std::array names{"accepted",   "stale",     "future", "duplicate",
                             "non_finite", "malformed", "missing"};
  const auto index = static_cast<size_t>(result);
  return index < names.size() ? names[index] : "unknown";
}

std::string_view name_of(run_status status) {
  if (status == run_status::finished)
    return "finished";
  return status == run_status::interrupted ? "interrupted" : "failed";
}

const envelope& head_of(const packet& message) {
  return std::visit([](const auto& typed) -> const envelope& { return typed.head; }, message);
}

bool has_tensors(const packet& message) {
  bool found = false;
  for_each_tensor(message, [&](const tensor&) { found = true; });
  return found;
}

std::string_view type_name(const packet& message) {
  constexpr std::array names{"model",     "push",         "verdict",    "pull",     "heartbeat",
                             "stop",      "leave",        "replica",    "share",    "beacon",
                             "transfer",  "transfer_ack", "invitation", "snapshot", "peer_report",
                             "roll_call", "inquiry",      "parcel",     "remark"};
  static_assert(names.size() == std::variant_size_v<packet>);
  return names.at(message.index());
}

bool overtakes(const packet& message) {
  return std::holds_alternative<heartbeat>(message) || std::holds_alternative<stop>(message) ||
         std::holds_alternative<leave>(message) || std::holds_alternative<beacon>(message) ||
         std::holds_alternative<user_metrics>(message);
}

} // namespace starling
