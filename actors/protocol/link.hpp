#pragma once

#include <memory>

#include <starling/actors/protocol/messages.hpp>

namespace starling {

/// Carries messages to other actors, near or far. It never blocks, and may lose what it is given.
class link {
public:
  virtual ~link() = default;
  virtual void carry(packet message) = 0;
};

/// One incarnation of an actor as a sender: it addresses messages and counts their bytes.
class outlet {
public:
  outlet(member self, uint64_t incarnation, std::shared_ptr<link> out)
      : self_(self), incarnation_(incarnation), out_(std::move(out)) {}

  void send(member to, packet message);

  member self() const { return self_; }
  uint64_t incarnation() const { return incarnation_; }
  int64_t epoch() const { return epoch_; }
  void enter_epoch(int64_t epoch) { epoch_ = epoch; }
  /// Heartbeats are not counted, and beacons apart.
  uint64_t bytes_sent() const { return bytes_sent_; }
  uint64_t liveness_bytes() const { return liveness_bytes_; }

private:
  member self_;
  uint64_t incarnation_;
  std::shared_ptr<link> out_;
  int64_t epoch_ = 0;
  uint64_t bytes_sent_ = 0;
  uint64_t liveness_bytes_ = 0;
};

} // namespace starling
