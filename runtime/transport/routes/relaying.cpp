// The broker's dealings with relays, which connect peers that cannot dial each other.
//
// Every peer keeps a connection to each relay. A peer that cannot dial another asks it, through a
// relay, to dial back. If that is of no use either, the relay gives both a ticket, both dial it,
// and it splices the two connections.

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include <starling/runtime/transport/routes/broker.hpp>

namespace starling::wire {
namespace {

/// How long a node waits for the other to answer an introduction.
constexpr int64_t introduction_ticks = 3;

/// So many ticks after its start, and ever more seldom, a relayed connection tries the direct way.
constexpr int64_t first_upgrade_tick = 8;

} // namespace

std::vector<connection*> broker::relays_for(size_t index) {
  std::vector<connection*> found;
  for (const size_t relay : relays_)
    if (const auto& other = remotes_.at(relay); relay != index && other.established)
      if (auto& conn = connections_.at(*other.established); !conn.is_relayed)
        found.push_back(&conn);
  return found;
}

void broker::introduce(size_t index) {
  auto& other = remotes_.at(index);
  const auto relays = relays_for(index);
  other.ticks_until_dial = relays.empty() ? 1 : introduction_ticks;
  other.has_dial_failed = false;
  if (relays.empty())
    return;
  const auto& own = settings_.own_address;
  const introduction wish{.from = settings_.self.node,
                          .to = other.node.name,
                          .address = own ? to_string(*own) : "",
                          .wants_splice = other.has_asked || (other.is_called && !own)};
  other.has_asked = !wish.wants_splice;
  other.is_called = false;
  other.introductions += wish.wants_splice ? 1 : 0;
  relays.at(other.introductions % relays.size())
      ->frames.write(frame_kind::introduction, wish.encode());
}

void broker::hear_introduction(connection& conn, introduction note) {
  const size_t sender = conn.remote.value();
  const auto& self = settings_.self.node;
  if (is_closing_)
    return;
  if (note.from != self && note.to != self) {
    pass_on(conn, std::move(note));
    return;
  }
  const auto& relay = remotes_.at(sender).node;
  const auto index = index_of(note.from == self ? note.to : note.from);
  if (!relay.is_relay || !index || *index == sender)
    return;
  auto& other = remotes_.at(*index);
  if (!note.ticket.empty()) {
    dial(relay.dial_at.value(), {},
         {.remote = *index, .ticket = note.ticket, .is_caller = note.from == self});
    return;
  }
  if (!other.node.open_group.empty())
    other.node.dial_at = config::parse_address(note.address);
  other.is_called = true;
  other.ticks_until_dial = other.idle_ticks = 0;
  redial(*index, "");
}

void broker::pass_on(connection& conn, introduction note) {
  if (!settings_.is_relay || note.from != remotes_.at(conn.remote.value()).node.name ||
      note.from == note.to)
    throw protocol_error("it asked for an introduction that it has no right to");
  const auto known = by_name_.find(note.to);
  if (known == by_name_.end() || !remotes_.at(known->second).established ||
      (note.wants_splice && !settings_.splices))
    return;
  auto& target = connections_.at(remotes_.at(known->second).established.value());
  if (std::max(target.unwritten_bytes(), conn.unwritten_bytes()) > 4 * chunk_bytes)
    return; // One of them does not read. The caller asks again.
  note.ticket = note.wants_splice ? splices_.issue_ticket().value_or("") : "";
  target.frames.write(frame_kind::introduction, note.encode());
  if (!note.ticket.empty())
    conn.frames.write(frame_kind::introduction, note.encode());
}

void broker::open_spliced(const dial_result& result) {
  auto& socket = result.outcome->socket;
  if (!socket.is_open() || is_closing_ || !remotes_.contains(result.remote))
    return;
  const auto id = self_->add_scribe(socket.release());
  auto& conn = connections_
                   .try_emplace(id, self_, id, settings_.tls.get(),
                                result.is_caller ? std::optional(result.remote) : std::nullopt)
                   .first->second;
  conn.is_relayed = conn.has_spoken = true;
  write_frame(conn.socket, frame_kind::splice, result.ticket);
  if (result.is_caller) {
    remotes_.at(result.remote).is_dialling = true;
    read_from(id);
  } else {
    pending_.add(conn);
  }
}

void broker::try_direct_way(size_t index) {
  auto& other = remotes_.at(index);
  const bool is_relayed = other.established && connections_.at(*other.established).is_relayed;
  other.relayed_ticks = is_relayed ? other.relayed_ticks + 1 : 0;
  if (other.relayed_ticks >= first_upgrade_tick &&
      std::has_single_bit(static_cast<uint64_t>(other.relayed_ticks)) && other.node.dial_at &&
      !std::exchange(other.is_dialling, true)) {
    dial(*other.node.dial_at, {}, {.remote = index});
  }
}

} // namespace starling::wire
