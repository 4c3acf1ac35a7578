#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/eventfd.h>

#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/bypass/stripes.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/sockets/socket_stream.hpp>

namespace starling::wire {
namespace {

/// To be sent, and on each stripe to be read. The kernel holds what a long link has under way.
constexpr size_t waiting_pieces_max = 16;

/// These bytes are the format. Pieces count from 1: number 0 is the greeting.
struct [[gnu::packed]] piece_header {
  uint64_t number;
  uint32_t bytes;
};

} // namespace

/// One stripe's socket, on its own thread. It throws `protocol_error`.
class stripes::carrier {
public:
  carrier(file_descriptor socket, const terms& agreed)
      : socket_(std::move(socket)), terms_(agreed) {
    const int on = 1;
    const int unsent_max = piece_bytes; // Or a slow stripe would hoard pieces that others wait for.
    setsockopt(socket_.awaited().fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    setsockopt(socket_.awaited().fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_max, sizeof(int));
    if (agreed.tls)
      tls_.emplace(*agreed.tls, socket_, !agreed.has_dialled);
  }

  /// Takes the handshake as far as it can go, and returns whether it is done.
  bool is_open() {
    if (is_open_ || (tls_ && !tls_->shake_hands()))
      return is_open_;
    if (tls_ && tls_->identity() != terms_.identity)
      throw protocol_error("it has another certificate than its connection");
    if (!terms_.has_dialled)
      send({});
    return is_open_ = true;
  }

  bool has_room() {
    socket_.write({}, {});
    return socket_.awaited().events == POLLIN;
  }

  void send(const piece& next) {
    std::vector<char> head;
    append_record(head, piece_header{next.number, static_cast<uint32_t>(next.bytes.size())});
    bytes().write(head, next.bytes);
  }

  std::optional<piece> receive() {
    if (!next_ && fill(header_)) {
      const auto header = std::bit_cast<piece_header>(header_);
      if (header.bytes > piece_bytes)
        throw protocol_error("it sent a piece that is too long");
      next_ = {.number = header.number, .bytes = std::vector<char>(header.bytes)};
    }
    return next_ && fill(next_->bytes) ? std::exchange(next_, std::nullopt) : std::nullopt;
  }

  /// Until the socket has news, or the alarm goes.
  void wait(const file_descriptor& alarm, bool wants_bytes) const {
    if (wants_bytes && socket_.has_ended())
      throw protocol_error("it hung up");
    std::array awaited{socket_.awaited(), pollfd{.fd = alarm.get(), .events = POLLIN}};
    if (!wants_bytes && awaited[0].events == POLLIN)
      awaited[0].fd = -1;
    else if (!wants_bytes)
      awaited[0].events = POLLOUT;
    poll(awaited.data(), awaited.size(), -1);
    if (!wants_bytes && awaited[0].revents > POLLOUT)
      throw protocol_error("it hung up");
    if (eventfd_t rings = 0; awaited[1].revents != 0)
      eventfd_read(alarm.get(), &rings);
  }

private:
  byte_stream& bytes() { return tls_ ? static_cast<byte_stream&>(*tls_) : socket_; }

  bool fill(std::span<char> room) {
    for (size_t count = 1; filled_ < room.size() && count > 0; filled_ += count)
      count = bytes().read(room.subspan(filled_));
    if (filled_ < room.size())
      return false;
    filled_ = 0;
    return true;
  }

  socket_stream socket_;
  const terms& terms_;
  std::optional<tls_stream> tls_;
  bool is_open_ = false;
  std::array<char, sizeof(piece_header)> header_{};
  std::optional<piece> next_;
  size_t filled_ = 0;
};

stripes::~stripes() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  for (auto& own : stripes_) {
    eventfd_write(own.alarm.get(), 1);
    if (own.thread.joinable())
      own.thread.join();
  }
}

void stripes::add(file_descriptor socket) {
  file_descriptor alarm(eventfd(0, EFD_CLOEXEC));
  if (!alarm.is_open())
    throw shortage(descriptor_advice());
  const std::scoped_lock lock(mutex_);
  auto& own = stripes_.emplace_back(stripe{.alarm = std::move(alarm)});
  own.thread = start_thread(
      [this, &own, socket = std::move(socket)]() mutable { run(own, std::move(socket)); });
}

void stripes::run(stripe& own, file_descriptor socket) try {
  carrier line(std::move(socket), terms_);
  for (bool wants_bytes = true, is_busy = true;;) {
    if (!is_busy)
      line.wait(own.alarm, wants_bytes);
    const bool is_open = line.is_open();
    auto arrival = is_open && wants_bytes ? line.receive() : std::nullopt;
    const bool has_room = is_open && line.has_room();
    std::unique_lock lock(mutex_);
    if (is_stopping_)
      return;
    const bool has_arrival = arrival.has_value();
    if (arrival)
      keep(own, std::move(*arrival));
    // TLS may hold bytes that the socket no longer announces.
    const bool was_paused = !std::exchange(wants_bytes, own.arrived.size() < waiting_pieces_max);
    is_busy = has_arrival || (was_paused && wants_bytes);
    own.is_idle = has_room && unsent_.empty();
    if (!has_room || unsent_.empty())
      continue;
    const auto next = std::move(unsent_.front());
    unsent_.pop_front();
    if (unsent_.size() <= waiting_pieces_max / 2 && std::exchange(is_owner_waiting_, false))
      wake_owner();
    lock.unlock();
    line.send(next);
    is_busy = true;
  }
} catch (const std::exception& failure) {
  logger().debug("a stripe has ended: {}", failure.what());
  const std::scoped_lock lock(mutex_);
  is_broken_ = true;
  wake_owner();
}

void stripes::keep(stripe& own, piece arrival) {
  if (arrival.number == 0 ? ++greeted_ == terms_.count : arrival.number == pieces_read_ + 1)
    wake_owner();
  if (arrival.number > 0)
    own.arrived.push_back(std::move(arrival));
}

void stripes::wake_owner() {
  if (!std::exchange(is_owner_called_, true))
    terms_.wake();
}

// -- The owner's side -----------------------------------------------------------------------------

bool stripes::is_ready() const {
  const std::scoped_lock lock(mutex_);
  return greeted_ >= terms_.count;
}

bool stripes::begin_turn() {
  const std::scoped_lock lock(mutex_);
  is_owner_called_ = false;
  const auto has_next = [&](const stripe& own) {
    return !own.arrived.empty() && own.arrived.front().number == pieces_read_ + 1;
  };
  const uint64_t before = pieces_read_;
  if (!readable_.empty()) // The other end has not said that it has moved, and gets no more room.
    return false;
  for (auto found = stripes_.begin();
       (found = std::ranges::find_if(stripes_, has_next)) != stripes_.end(); ++pieces_read_) {
    if (found->arrived.size() == waiting_pieces_max)
      eventfd_write(found->alarm.get(), 1);
    readable_.push_back(std::move(found->arrived.front()));
    found->arrived.pop_front();
  }
  return pieces_read_ > before;
}

size_t stripes::read(std::span<char> room) {
  if (unread_.empty() && !readable_.empty()) {
    unread_ = readable_.front().bytes;
    has_read_all_ |= unread_.empty();
  }
  const size_t count = copy_front(unread_, room);
  if (count > 0 && unread_.empty())
    readable_.pop_front();
  return count;
}

void stripes::queue(std::vector<char> bytes) {
  const std::scoped_lock lock(mutex_);
  unsent_.push_back({.number = ++pieces_written_, .bytes = std::move(bytes)});
  if (const auto idle = std::ranges::find_if(stripes_, &stripe::is_idle); idle != stripes_.end()) {
    idle->is_idle = false;
    eventfd_write(idle->alarm.get(), 1);
  }
}

void stripes::write(std::span<const char> head, std::span<const char> body) {
  while (!has_finished_ && head.size() + body.size() > 0) {
    std::vector<char> bytes;
    for (auto* part : {&head, &body}) {
      const auto front = take(*part, piece_bytes - bytes.size());
      bytes.insert(bytes.end(), front.begin(), front.end());
    }
    queue(std::move(bytes));
  }
}

bool stripes::has_room() {
  const std::scoped_lock lock(mutex_);
  is_owner_waiting_ = unsent_.size() >= waiting_pieces_max;
  return !is_owner_waiting_;
}

size_t stripes::unwritten_bytes() const {
  const std::scoped_lock lock(mutex_);
  return (unsent_.size() - std::min(unsent_.size(), 2 * waiting_pieces_max)) * piece_bytes;
}

// The end of the socket could overtake the last pieces.
bool stripes::finish() {
  if (!std::exchange(has_finished_, true))
    queue({});
  return false;
}

bool stripes::has_ended() const {
  const std::scoped_lock lock(mutex_);
  return is_broken_ || has_read_all_;
}

} // namespace starling::wire
