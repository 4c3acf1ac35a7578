#include <starling/actors/protocol/message_queue.hpp>

namespace starling {
namespace {

/// So many of a worker's remarks can wait for a link before one replaces another.
constexpr uint64_t remarks_waiting_max = 1024;

/// Sets apart the messages of one type that do not stand in for each other.
int64_t lane_of(const packet& message) {
  if (const auto* shared = std::get_if<share>(&message))
    return static_cast<int64_t>(shared->what);
  if (const auto* numbered = std::get_if<transfer>(&message))
    return static_cast<int64_t>(static_cast<uint64_t>(numbered->seq) % transfers_open_max);
  if (const auto* word = std::get_if<invitation>(&message))
    return static_cast<int64_t>(word->says);
  if (const auto* answer = std::get_if<snapshot>(&message))
    return answer->id == 0 ? 0 : 1;
  if (const auto* handed = std::get_if<state_reply>(&message))
    return handed->values.parameters.empty() ? 0 : 1;
  if (const auto* logged = std::get_if<user_metrics>(&message))
    return static_cast<int64_t>(static_cast<uint64_t>(logged->number) % remarks_waiting_max);
  const auto* call = std::get_if<roll_call>(&message);
  return call != nullptr && call->is_answer ? 1 : 0;
}

} // namespace

message_queue::slot message_queue::slot_of(const packet& message) {
  return {head_of(message).from, head_of(message).to, message.index(), lane_of(message)};
}

bool message_queue::has_tensor_behind(const slot& which) const {
  const auto [from, to, type, what] = which;
  return std::any_of(slots_.lower_bound({from, to, 0, {}}),
                     slots_.lower_bound({from, to, std::variant_size_v<packet>, {}}),
                     [ticket = slots_.at(which).ticket](const auto& other) {
                       return other.second.ticket > ticket &&
                              has_tensors(other.second.content->message);
                     });
}

void message_queue::add(item next) {
  const auto [found, is_new] = slots_.try_emplace(slot_of(next.message));
  auto& [content, ticket] = found->second;
  if (is_new) {
    content = items_.insert(items_.end(), std::move(next));
    ticket = ++tickets_;
    return;
  }
  *content = std::move(next);
  // A pull or a verdict speaks of tensors sent before it, so it must stay behind them. Otherwise it
  // keeps the old one's place: going to the back at each repeat, it would never leave a busy link.
  const auto* handed = std::get_if<state_reply>(&content->message);
  const bool is_question =
      handed ? handed->values.parameters.empty() : !has_tensors(content->message);
  if (is_question && has_tensor_behind(found->first)) {
    items_.splice(items_.end(), items_, content);
    ticket = ++tickets_;
  }
}

std::optional<message_queue::item> message_queue::take() {
  if (items_.empty())
    return std::nullopt;
  auto next = std::move(items_.front());
  items_.pop_front();
  slots_.erase(slot_of(next.message));
  return next;
}

} // namespace starling
