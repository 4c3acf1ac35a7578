#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/bypass/bypass.hpp>

namespace starling::wire {

/// A ring buffer for each direction, in memory that two processes of one user share. It spares
/// the kernel's work for TCP on loopback. `read` throws `protocol_error`.
class shared_rings : public bypass {
public:
  static constexpr size_t ring_bytes = size_t{2} << 20U;

  /// Has the other process begin a turn.
  using doorbell = std::function<void()>;

  /// Makes the memory, and notes in the offer where it is. Null if the system refuses.
  static std::unique_ptr<shared_rings> make(bypass_offer& offer, doorbell bell);
  /// Null unless the offer names such memory, and this process may open it.
  static std::unique_ptr<shared_rings> open(const bypass_offer& offer, doorbell bell);

  size_t read(std::span<char> room) override;
  void write(std::span<const char> head, std::span<const char> body) override;
  bool is_ready() const override { return true; }
  bool begin_turn() override;
  bool has_room() override;
  size_t unwritten_bytes() const override { return overflow_.size(); }
  bool finish() override { return overflow_.empty(); }
  bool has_ended() const override { return false; }

private:
  struct ring;

  static std::unique_ptr<shared_rings> map(const file_descriptor& file, bool is_maker,
                                           doorbell bell);
  size_t free_bytes() const;
  void put(std::span<const char>& bytes);

  file_descriptor file_; ///< Until the other end has opened it.
  std::shared_ptr<void> mapping_;
  ring* in_ = nullptr;
  ring* out_ = nullptr;
  doorbell bell_;
  /// The other process can change the counts in a ring, so these are what is used.
  uint64_t read_ = 0;
  uint64_t written_ = 0;
  uint64_t readable_end_ = 0;
  uint64_t written_before_turn_ = 0;
  std::vector<char> overflow_;
};

} // namespace starling::wire
