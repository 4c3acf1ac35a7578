#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/bypass/bypass.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling::wire {

/// One stream of bytes over several TCP connections. The kernel lets a connection have about 4 MB
/// under way, which is 335 Mbit/s at a round trip of 100 ms. And each stripe has a thread, so TLS
/// runs on several cores.
///
/// The bytes travel in numbered pieces, each on the first stripe that has room. An empty piece ends
/// the stream. If one stripe breaks, all have.
class stripes : public bypass {
public:
  static constexpr size_t count_max = 8;
  static constexpr size_t piece_bytes = size_t{64} << 10U;

  struct terms {
    size_t count = 0;
    bool has_dialled = false;
    std::shared_ptr<const tls_context> tls;
    std::string identity;       ///< Under TLS, that of the other end of the connection.
    std::function<void()> wake; ///< It is called on other threads.
  };

  explicit stripes(terms given) : terms_(std::move(given)) {}
  stripes(const stripes&) = delete;
  stripes& operator=(const stripes&) = delete;
  ~stripes() override;

  bool is_complete() const { return stripes_.size() == terms_.count; }

  /// Takes a socket over which the ticket has gone, and nothing else. The end that was dialled
  /// speaks first. Throws `shortage`.
  void add(file_descriptor socket);

  size_t read(std::span<char> room) override;
  void write(std::span<const char> head, std::span<const char> body) override;
  bool is_ready() const override;
  bool begin_turn() override;
  bool has_room() override;
  size_t unwritten_bytes() const override;
  bool finish() override;
  bool has_ended() const override;

private:
  struct piece {
    uint64_t number = 0;
    std::vector<char> bytes;
  };

  struct stripe {
    file_descriptor alarm;
    std::deque<piece> arrived;
    bool is_idle = false; ///< Its thread waits for a piece to send.
    std::thread thread;
  };

  class carrier;

  void run(stripe& own, file_descriptor socket);
  void queue(std::vector<char> bytes);
  // These two need the lock.
  void keep(stripe& own, piece arrival);
  void wake_owner();

  terms terms_;
  std::deque<piece> readable_; ///< These four are the owner's alone.
  std::span<const char> unread_;
  bool has_finished_ = false;
  bool has_read_all_ = false;
  mutable std::mutex mutex_;
  std::deque<stripe> stripes_;
  std::deque<piece> unsent_;
  uint64_t pieces_written_ = 0;
  uint64_t pieces_read_ = 0;
  size_t greeted_ = 0;
  bool is_owner_called_ = false;
  bool is_owner_waiting_ = false; ///< For room.
  bool is_broken_ = false;
  bool is_stopping_ = false;
};

} // namespace starling::wire
