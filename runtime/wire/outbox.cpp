#include <cstring>
#include <utility>

#include <starling/actors/serialization.hpp>
#include <starling/runtime/wire/outbox.hpp>

namespace starling::wire {

void outbox::add(packet message) {
  auto& queue = overtakes(message) ? urgent_ : ordered_;
  queue.add({std::move(message)});
}

bool outbox::write_next(std::vector<char>& out) {
  if (write_message(urgent_, out))
    return true;
  if (unsent_.empty())
    return write_message(ordered_, out);
  write_chunk(out);
  return true;
}

void outbox::keep_only_urgent() {
  ordered_ = {};
  abandon_transfer();
}

bool outbox::write_message(message_queue& queue, std::vector<char>& out) {
  auto next = queue.take();
  if (!next)
    return false;
  auto& message = next->message;
  uint32_t notices = 0;
  std::vector<char> payload(sizeof(notices));
  for_each_tensor(message, [&](tensor& values) {
    const auto notice = std::bit_cast<std::array<char, sizeof(tensor_notice)>>(
        tensor_notice{.type = static_cast<uint8_t>(values.type()), .size = values.size()});
    ++notices;
    payload.insert(payload.end(), notice.begin(), notice.end());
    if (!values.empty())
      unsent_.push_back({.values = std::exchange(values, {})});
  });
  std::memcpy(payload.data(), &notices, sizeof(notices));
  encode(std::move(message), payload);
  append_frame(out, frame_kind::message, payload);
  return true;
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
