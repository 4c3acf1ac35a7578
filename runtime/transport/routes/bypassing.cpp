// How the broker moves a busy connection's frames to a bypass.
//
// The end that was dialled makes the offer, when it sees the need or is asked to. The other moves
// first, once the bypass is ready. Each end says `moved`, and from then on its socket carries only
// a doorbell. If the bypass cannot be set up, the frames stay where they are. If it breaks later,
// so does the connection.

#include <fcntl.h>

#include <caf/io/scribe.hpp>
#include <caf/send.hpp>

#include <starling/runtime/system/cores.hpp>
#include <starling/runtime/system/fork_guard.hpp>
#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/bypass/path.hpp>
#include <starling/runtime/transport/bypass/shared_rings.hpp>
#include <starling/runtime/transport/bypass/stripes.hpp>
#include <starling/runtime/transport/routes/broker.hpp>

namespace starling::wire {
namespace {

/// The need is judged each time that so much more has been written.
constexpr size_t judged_bytes = size_t{4} << 20U;
/// Many connections fill a link without help, and each bypass costs threads or memory.
constexpr size_t stripes_of_node = 64;
constexpr size_t connections_with_rings_max = 32;

shared_rings::doorbell doorbell_of(connection& conn) {
  return [&conn] { conn.ring_doorbell(); };
}

} // namespace

void broker::consider_bypass(connection& conn) {
  if (conn.has_sought_bypass || conn.is_relayed || is_closing_ ||
      conn.socket.written_bytes() < conn.judged_at + judged_bytes)
    return;
  conn.judged_at = conn.socket.written_bytes();
  static const int cores = usable_cores();
  const auto way = path::of(socket_of(conn.id));
  if (!way.is_local && !way.needs_stripes(settings_.tls != nullptr, cores))
    return;
  if (conn.is_dialled) {
    conn.has_sought_bypass = true;
    conn.frames.write(frame_kind::offer, {});
  } else {
    offer_bypass(conn);
  }
}

void broker::offer_bypass(connection& conn) {
  if (std::exchange(conn.has_sought_bypass, true) || conn.is_relayed || is_closing_ ||
      !has_free_descriptors(2 * stripes::count_max + descriptors_reserved))
    return;
  const auto way = path::of(socket_of(conn.id));
  bypass_offer offer{.caller_port = way.other_port};
  conn.ticket = random_bytes(offer.ticket.size());
  std::ranges::copy(conn.ticket, offer.ticket.begin());
  if (!way.is_local || settings_.near == local_way::stripes) {
    offer.stripes = std::min(stripes::count_max, stripes_of_node / connections_.size());
    if (offer.stripes > (settings_.tls ? 0 : 1))
      conn.other_way = make_stripes(conn, offer.stripes);
  } else if (settings_.near == local_way::memory &&
             connections_.size() <= connections_with_rings_max) {
    conn.other_way = shared_rings::make(offer, doorbell_of(conn));
  }
  std::vector<char> bytes;
  append_record(bytes, offer);
  if (conn.other_way)
    conn.frames.write(frame_kind::offer, bytes);
}

void broker::hear_offer(connection& conn, std::span<const char> bytes) {
  if (!conn.is_dialled) {
    offer_bypass(conn);
    return;
  }
  const auto offer = take_record<bypass_offer>(bytes, "it sent a malformed offer");
  if (!conn.ticket.empty() || offer.stripes > stripes::count_max)
    throw protocol_error("it made an offer that it has no right to");
  conn.has_sought_bypass = true;
  conn.ticket.assign(offer.ticket.begin(), offer.ticket.end());
  const auto& where = remotes_.at(conn.remote.value()).node.dial_at;
  if (!where || conn.is_relayed ||
      !has_free_descriptors(size_t{2} * offer.stripes + descriptors_reserved))
    return;
  if (offer.stripes > 0)
    conn.other_way = make_stripes(conn, offer.stripes);
  else if (offer.caller_port == path::of(socket_of(conn.id)).own_port)
    conn.other_way = shared_rings::open(offer, doorbell_of(conn));
  for (size_t count = 0; count < offer.stripes; ++count)
    dial(*where, {}, {.ticket = conn.ticket, .is_stripe = true});
  move_if_ready(conn);
}

void broker::move_if_ready(connection& conn) {
  if (!conn.other_way || conn.writes_other_way || is_closing_ ||
      !(conn.is_dialled ? conn.other_way->is_ready() : conn.reads_other_way))
    return;
  conn.frames.write(frame_kind::moved, {});
  conn.frames.write_to(*conn.other_way);
  conn.writes_other_way = true;
  logger().debug(
      "the frames for {} go {}", describe(conn),
      dynamic_cast<stripes*>(conn.other_way.get()) != nullptr ? "over stripes" : "through memory");
}

void broker::hear_of_move(connection& conn) {
  if (!conn.other_way || conn.reads_other_way || conn.is_dialled != conn.writes_other_way)
    throw protocol_error("it moved to a bypass that is not there");
  conn.reads_other_way = true;
  conn.socket.offer({});
  conn.frames.read_from(*conn.other_way);
  conn.other_way->begin_turn();
  move_if_ready(conn);
  caf::anon_send(caf::actor_cast<caf::actor>(self_), bypass_news{conn.id});
}

void broker::on(const bypass_news& news) {
  const auto found = connections_.find(news.id);
  if (found == connections_.end() || !found->second.other_way)
    return;
  auto& conn = found->second;
  if (conn.other_way->has_ended() && !conn.writes_other_way && conn.is_dialled) {
    conn.other_way.reset();
    return;
  }
  if (conn.other_way->begin_turn())
    conn.silent_ticks = 0;
  move_if_ready(conn);
  read_from(news.id);
  if (connections_.contains(news.id) && conn.writes_other_way && conn.other_way->has_ended())
    on(caf::io::connection_closed_msg{news.id});
}

// -- Stripes --------------------------------------------------------------------------------------

std::unique_ptr<bypass> broker::make_stripes(const connection& conn, size_t count) {
  return std::make_unique<stripes>(stripes::terms{.count = count,
                                                  .has_dialled = conn.is_dialled,
                                                  .tls = settings_.tls,
                                                  .identity = conn.frames.identity().value_or(""),
                                                  .wake = [us = self_->address(), id = conn.id] {
                                                    caf::anon_send(caf::actor_cast<caf::actor>(us),
                                                                   bypass_news{id});
                                                  }});
}

connection* broker::awaiting_stripe(std::string_view ticket) {
  for (auto& [id, conn] : connections_)
    if (const auto* own = dynamic_cast<stripes*>(conn.other_way.get());
        own != nullptr && !own->is_complete() && conn.ticket == ticket)
      return &conn;
  return nullptr;
}

void broker::add_stripe(std::string_view ticket, file_descriptor socket) {
  auto* conn = awaiting_stripe(ticket);
  if (conn == nullptr)
    return;
  try {
    std::vector<char> first;
    append_header(first, frame_kind::stripe, ticket.size());
    first.insert(first.end(), ticket.begin(), ticket.end());
    if (socket.is_open() && (!conn->is_dialled || send(socket.get(), first.data(), first.size(),
                                                       MSG_NOSIGNAL) == std::ssize(first))) {
      dynamic_cast<stripes&>(*conn->other_way).add(std::move(socket));
      return;
    }
  } catch (const shortage& failure) {
    logger().debug("no stripes for {}: {}", describe(*conn), failure.what());
  }
  if (!conn->writes_other_way)
    conn->other_way.reset();
}

// CAF goes on reading the socket until this message is over, so it is taken away in the next.
bool broker::is_stripe(connection& caller, std::span<const char> first) {
  std::vector<char> header;
  append_header(header, frame_kind::stripe, sizeof(bypass_offer::ticket));
  if (!std::ranges::equal(take(first, header.size()), header))
    return false;
  const std::string ticket(first.begin(), first.end());
  const auto* conn = awaiting_stripe(ticket);
  if (conn == nullptr || conn->is_dialled)
    return false;
  caller.is_dismissed = true;
  caf::anon_send(caf::actor_cast<caf::actor>(self_), stripe_arrival{caller.id, ticket});
  return true;
}

void broker::on(const stripe_arrival& arrival) {
  const auto removed = connections_.extract(arrival.id);
  if (removed.empty())
    return;
  pending_.remove(removed.mapped());
  file_descriptor socket(fcntl(socket_of(arrival.id), F_DUPFD_CLOEXEC, 0));
  keep_from_forks(socket.get());
  if (const auto scribe = self_->take(arrival.id)) // Its `close` would shut the socket down.
    scribe->remove_from_loop();
  add_stripe(arrival.ticket, std::move(socket));
}

} // namespace starling::wire
