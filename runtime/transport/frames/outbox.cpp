#include <cstring>
#include <utility>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/transport/frames/outbox.hpp>

namespace starling::wire {
namespace {

/// Up to here, copying values costs less than a system call and a packet of their own.
constexpr size_t gathered_bytes_max = 16384;

} // namespace

void outbox::add(packet message) {
  auto& queue = overtakes(message) ? urgent_ : ordered_;
  queue.add({std::move(message)});
}

bool outbox::write_next(byte_stream& out) {
  std::vector<char> head;
  if (!append_message(urgent_, head) && unsent_.empty() && !append_message(ordered_, head))
    return false;
  std::span<const char> body;
  tensor holder;
  while (!unsent_.empty() && head.size() + body.size() <= gathered_bytes_max) {
    head.insert(head.end(), body.begin(), body.end());
    auto& [values, sent_bytes] = unsent_.front();
    holder = values;
    body = {values.data<char>() + sent_bytes,
            std::min(chunk_bytes, values.size_bytes() - sent_bytes)};
    append_header(head, frame_kind::chunk, body.size());
    sent_bytes += body.size();
    if (sent_bytes == values.size_bytes())
      unsent_.pop_front();
  }
  out.write(head, body);
  return true;
}

void outbox::keep_only_urgent() {
  ordered_ = {};
  abandon_transfer();
}

bool outbox::append_message(message_queue& queue, std::vector<char>& out) {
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
  append_header(out, frame_kind::message, payload.size());
  out.insert(out.end(), payload.begin(), payload.end());
  return true;
}

} // namespace starling::wire
