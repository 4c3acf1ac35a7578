#include <utility>

#include <starling/actors/protocol/link.hpp>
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

void outbox::add_ack(transfer_position arrived, size_t new_bytes) {
  ack_ = arrived;
  ack_bytes_ += new_bytes;
}

bool outbox::write_next(byte_stream& out) {
  std::vector<char> head;
  begin_next(urgent_, head);
  if (head.empty() && unsent_.empty() && !is_suspended_) {
    if (next_to_write_ < next_number_)
      head = write_from({.number = next_to_write_}).frame;
    else
      begin_next(ordered_, head);
  }
  if (head.empty() && unsent_.empty() && ack_bytes_ < ack_after_bytes)
    return false;
  if (const auto arrived = std::exchange(ack_, std::nullopt)) {
    append_header(head, frame_kind::ack, sizeof(*arrived));
    append_record(head, *arrived);
    ack_bytes_ = 0;
  }
  std::span<const char> body;
  while (!unsent_.empty() && head.size() + body.size() <= gathered_bytes_max) {
    head.insert(head.end(), body.begin(), body.end());
    body = take(unsent_.front(), chunk_bytes);
    append_header(head, frame_kind::chunk, body.size());
    if (unsent_.front().empty())
      unsent_.pop_front();
  }
  out.write(head, body);
  return true;
}

void outbox::begin_next(message_queue& queue, std::vector<char>& out) {
  auto next = queue.take();
  if (!next)
    return;
  kept_transfer made;
  std::vector<char> payload;
  uint32_t tensors = 0;
  for_each_tensor(next->message, [&](tensor& values) {
    append_record(
        payload, tensor_notice{.type = static_cast<uint8_t>(values.type()), .size = values.size()});
    ++tensors;
    made.bytes += values.size_bytes();
    if (!values.empty())
      made.values.push_back(std::exchange(values, {}));
  });
  encode(next->message, payload);
  append_header(out, frame_kind::message, sizeof(message_header) + payload.size());
  append_record(out,
                message_header{.transfer = made.bytes > 0 ? next_number_ : 0, .tensors = tensors});
  out.insert(out.end(), payload.begin(), payload.end());
  if (made.bytes == 0)
    return;
  while (!kept_.empty() &&
         (kept_bytes_ - kept_.front().bytes > kept_bytes_max || kept_.size() >= kept_transfers_max))
    forget_oldest();
  made.frame = out;
  kept_bytes_ += made.bytes;
  kept_.push_back(std::move(made));
  write_from({.number = next_number_++});
}

const outbox::kept_transfer& outbox::write_from(transfer_position first) {
  const auto& kept = kept_.at(first.number - oldest_number());
  for (const auto& values : kept.values) {
    std::span rest(values.data<char>(), values.size_bytes());
    first.bytes -= take(rest, first.bytes).size();
    if (!rest.empty())
      unsent_.push_back(rest);
  }
  next_to_write_ = first.number + 1;
  return kept;
}

void outbox::on_ack(transfer_position arrived) {
  // The transfer that is being written must stay, since `unsent_` points into its tensors.
  const uint64_t first_unwritten = next_to_write_ - (unsent_.empty() ? 0 : 1);
  if (arrived.number > first_unwritten)
    throw protocol_error("it acknowledged a message that was not sent");
  while (oldest_number() < arrived.number)
    forget_oldest();
  if (!is_suspended_)
    return;
  const bool is_inside = arrived.number == oldest_number() && arrived.bytes > 0;
  if (is_inside && (kept_.empty() || arrived.bytes >= kept_.front().bytes))
    throw protocol_error("it acknowledged values that were not sent");
  is_suspended_ = false;
  next_to_write_ = oldest_number();
  if (is_inside)
    write_from(arrived);
}

void outbox::suspend() {
  unsent_.clear();
  next_to_write_ = next_number_;
  is_suspended_ = !kept_.empty();
}

void outbox::forget_oldest() {
  kept_bytes_ -= kept_.front().bytes;
  kept_.pop_front();
}

void outbox::forget_transfers() {
  kept_.clear();
  kept_bytes_ = 0;
  suspend();
}

void outbox::forget_waiting_values() {
  for (auto waiting = std::exchange(ordered_, {}); auto next = waiting.take();)
    if (tensor_bytes(next->message) == 0)
      ordered_.add(std::move(*next));
}

void outbox::keep_only_urgent() {
  ordered_ = {};
  ack_.reset();
  ack_bytes_ = 0;
  forget_transfers();
}

} // namespace starling::wire
