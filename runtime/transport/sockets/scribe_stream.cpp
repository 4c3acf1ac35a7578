#include <array>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <starling/runtime/system/fork_guard.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/sockets/scribe_stream.hpp>

namespace starling::wire {
namespace {

constexpr size_t scribe_read_bytes = 4096;
/// After so many bytes in one direction, the I/O thread gets back to the other connections.
constexpr size_t turn_bytes = size_t{2} << 20U;

iovec part_of(std::span<const char> bytes) {
  return {const_cast<char*>(bytes.data()), bytes.size()};
}

} // namespace

scribe_stream::scribe_stream(caf::io::abstract_broker* broker, caf::io::connection_handle id)
    : broker_(broker), id_(std::move(id)) {
  // The kernel would otherwise queue megabytes, which nothing could overtake or replace.
  const int unsent_max = 4 * chunk_bytes;
  setsockopt(socket(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_max, sizeof(unsent_max));
  keep_from_forks(socket());
  broker_->ack_writes(id_, true);
  broker_->configure_read(id_, caf::io::receive_policy::at_most(scribe_read_bytes));
}

void scribe_stream::offer(std::span<const char> bytes) {
  offered_ = bytes;
  read_allowance_ = bytes.size() == scribe_read_bytes ? turn_bytes : 0;
}

void scribe_stream::note_unwritten(size_t bytes) {
  unwritten_bytes_ = bytes;
  written_in_turn_ = 0;
}

// Here and below, an error or the end of the stream is left for CAF to meet and report.
size_t scribe_stream::read(std::span<char> room) {
  if (!offered_.empty())
    return copy_front(offered_, room);
  const ssize_t count =
      read_allowance_ > 0 ? recv(socket(), room.data(), room.size(), MSG_DONTWAIT) : 0;
  const auto size = static_cast<size_t>(std::max<ssize_t>(count, 0));
  read_allowance_ -= size > 0 ? std::min(size, read_allowance_) : read_allowance_;
  return size;
}

void scribe_stream::write(std::span<const char> head, std::span<const char> body) {
  written_bytes_ += head.size() + body.size();
  if (unwritten_bytes_ == 0 && written_in_turn_ < turn_bytes) {
    std::array parts{part_of(head), part_of(body)};
    const msghdr both{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const auto sent = static_cast<size_t>(
        std::max<ssize_t>(sendmsg(socket(), &both, MSG_DONTWAIT | MSG_NOSIGNAL), 0));
    written_in_turn_ += sent;
    take(body, sent - take(head, sent).size());
  }
  if (head.empty() && body.empty())
    return;
  auto& buffer = broker_->wr_buf(id_);
  for (const auto part : {head, body})
    buffer.insert(buffer.end(), part.begin(), part.end());
  unwritten_bytes_ += head.size() + body.size();
  broker_->flush(id_);
}

void scribe_stream::stop_writing() const {
  shutdown(socket(), SHUT_WR);
}

void scribe_stream::cut() const {
  shutdown(socket(), SHUT_RDWR);
  broker_->close(id_);
}

} // namespace starling::wire
