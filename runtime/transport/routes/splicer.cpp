#include <algorithm>
#include <array>

#include <starling/runtime/transport/admission/limits.hpp>
#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/routes/splicer.hpp>

namespace starling::wire {

std::optional<std::string> splicer::issue_ticket() {
  if (tickets_.size() >= pending_allowed())
    return std::nullopt;
  return tickets_.try_emplace(random_bytes(ticket_bytes)).first->first;
}

bool splicer::adopt(const scribe_stream& socket, handle id, std::span<const char> first) {
  std::vector<char> header;
  append_header(header, frame_kind::splice, ticket_bytes);
  if (!std::ranges::equal(take(first, header.size()), header))
    return false;
  const auto shown = take(first, ticket_bytes);
  const auto found = tickets_.find({shown.begin(), shown.end()});
  if (found == tickets_.end())
    return false;
  auto& own = ends_.emplace(id, end{.socket = socket}).first->second;
  const auto other = found->second.first ? ends_.find(*found->second.first) : ends_.end();
  if (other == ends_.end()) {
    found->second.first = id;
    own.early.assign(first.begin(), first.end());
    broker_->halt(id);
    return true;
  }
  tickets_.erase(found);
  own.partner = other->first;
  other->second.partner = id;
  own.socket.write(std::exchange(other->second.early, {}), {});
  other->second.socket.write(first, {});
  broker_->trigger(other->first);
  return true;
}

// A source is not read while its partner has bytes waiting, so a slow receiver costs no memory.
void splicer::on_data(handle id, std::span<const char> bytes) {
  auto& from = ends_.at(id);
  if (!from.partner)
    return;
  auto& to = ends_.at(*from.partner);
  from.idle_ticks = to.idle_ticks = 0;
  from.socket.offer(bytes);
  std::array<char, size_t{64} << 10U> block; // NOLINT(*-member-init): it is only scratch space.
  while (const size_t count = from.socket.read(block)) {
    to.socket.write({block.data(), count}, {});
    if (to.socket.unwritten_bytes() > 0) {
      broker_->halt(id);
      return;
    }
  }
}

void splicer::on_written(handle id, size_t unwritten) {
  auto& to = ends_.at(id);
  to.socket.note_unwritten(unwritten);
  to.idle_ticks = 0;
  if (!to.partner && unwritten == 0)
    to.socket.stop_writing();
  if (!to.partner)
    return;
  ends_.at(*to.partner).idle_ticks = 0;
  if (unwritten == 0)
    broker_->trigger(*to.partner);
}

// The partner still gets what is on its way, which may be a farewell.
void splicer::on_closed(handle id) {
  const auto gone = ends_.extract(id);
  gone.mapped().socket.cut();
  if (const auto partner = gone.mapped().partner) {
    auto& other = ends_.at(*partner);
    other.partner.reset();
    broker_->trigger(*partner);
    if (other.socket.unwritten_bytes() == 0)
      other.socket.stop_writing();
  }
}

void splicer::tick(int64_t ticks_max) {
  for (auto& [text, waiting] : tickets_)
    ++waiting.ticks;
  std::erase_if(tickets_, [&](const auto& item) { return item.second.ticks > ticks_max; });
  std::vector<handle> idle;
  for (auto& [id, own] : ends_)
    if (++own.idle_ticks > ticks_max)
      idle.push_back(id);
  for (const auto& id : idle)
    on_closed(id);
}

void splicer::close_all() {
  while (!ends_.empty())
    on_closed(ends_.begin()->first);
}

} // namespace starling::wire
