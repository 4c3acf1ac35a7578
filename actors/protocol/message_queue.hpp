#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <tuple>

#include <starling/actors/protocol/messages.hpp>
#include <starling/config/forms.hpp>

namespace starling {

/// Messages that wait for a link. A message replaces any of its type and lane between the same two
/// actors, so a receiver that is slow or frozen costs bounded memory, and then gets the newest
/// model rather than a backlog.
class message_queue {
public:
  struct item {
    packet message;
    std::shared_ptr<void> journey; ///< On a simulated link: what the network knows of it.
  };

  void add(item next);
  std::optional<item> take();

  const std::list<item>& items() const { return items_; }
  size_t size() const { return slots_.size(); }

private:
  using slot = std::tuple<member, member, size_t, int64_t>;

  struct place {
    std::list<item>::iterator content;
    uint64_t ticket = 0; ///< Rises towards the back of the queue.
  };

  static slot slot_of(const packet& message);

  bool has_transfer_behind(const slot& which) const;

  std::list<item> items_;
  std::map<slot, place> slots_;
  uint64_t tickets_ = 0;
};

} // namespace starling
