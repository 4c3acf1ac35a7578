#include <utility>

#include <starling/actors/serialization.hpp>
#include <starling/runtime/wire/outbox.hpp>

namespace starling::wire {

outbox::slot outbox::slot_of(const packet& message) {
  return {message.index(), head_of(message).from, head_of(message).to};
}

void outbox::add(packet message) {
  auto& queue = overtakes(message) ? urgent_ : ordered_;
  const auto [place, is_new] = slots_.try_emplace(slot_of(message));
  if (is_new) {
    place->second = queue.insert(queue.end(), std::move(message));
    return;
  }
  // A pull or a verdict speaks of tensors sent before it, so it must stay behind them: a newer
  // tensor takes the old one's place, and anything else goes to the back.
  bool has_tensors = false;
  for_each_tensor(message, [&](const tensor&) { has_tensors = true; });
  *place->second = std::move(message);
  if (!has_tensors)
    queue.splice(queue.end(), queue, place->second);
}

bool outbox::write_next(std::vector<char>& out) {
  if (!urgent_.empty())
    write_message(urgent_, out);
  else if (!unsent_.empty())
    write_chunk(out);
  else if (!ordered_.empty())
    write_message(ordered_, out);
  else
    return false;
  return true;
}

void outbox::keep_only_urgent() {
  for (const auto& message : std::exchange(ordered_, {}))
    slots_.erase(slot_of(message));
  abandon_transfer();
}

void outbox::write_message(std::list<packet>& queue, std::vector<char>& out) {
  auto message = std::move(queue.front());
  queue.pop_front();
  slots_.erase(slot_of(message));
  std::vector<char> payload{0}; // How many notices follow.
  for_each_tensor(message, [&](tensor& values) {
    const auto notice = std::bit_cast<std::array<char, sizeof(tensor_notice)>>(
        tensor_notice{.type = static_cast<uint8_t>(values.type()), .size = values.size()});
    ++payload[0];
    payload.insert(payload.end(), notice.begin(), notice.end());
    if (!values.empty())
      unsent_.push_back({.values = std::exchange(values, {})});
  });
  encode(std::move(message), payload);
  append_frame(out, frame_kind::message, payload);
}

void outbox::write_chunk(std::vector<char>& out) {
  auto& [values, sent_bytes] = unsent_.front();
  const size_t size = std::min(chunk_bytes, values.size_bytes() - sent_bytes);
  append_frame(out, frame_kind::chunk, {values.data<char>() + sent_bytes, size});
  sent_bytes += size;
  if (sent_bytes == values.size_bytes())
    unsent_.pop_front();
}

} // namespace starling::wire
