// Connections and their traffic. handshake.cpp decides who gets one.

#include <utility>

#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/routes/broker.hpp>

namespace starling::wire {
namespace {

constexpr duration dial_limit = std::chrono::seconds(4);

/// The most that an honest node has under way, with room for a receiver that is held up.
size_t backlog_bytes_max(const peer& other) {
  const size_t messages = other.is_on_demand ? transfers_open_max + 4 : 4;
  return backlog_spare_bytes +
         other.members.size() * (messages * other.tensor_bytes_max + 16 * message_cost_bytes);
}

} // namespace

broker::broker(caf::io::broker* self, endpoint_settings settings)
    : self_(self), settings_(std::move(settings)), hello_(encode_hello(settings_.self)) {
  for (auto& next : std::exchange(settings_.peers, {})) {
    for (const auto who : next.members)
      homes_[who] = peers_.size();
    const backlog delivered(backlog_bytes_max(next));
    peers_.push_back({.settings = std::move(next), .delivered = delivered});
  }
}

// -- Connections ----------------------------------------------------------------------------------

void broker::on(command order) {
  if (order == command::open) {
    open();
  } else if (order == command::tick) {
    tick();
  } else if (order == command::close) {
    close();
  } else {
    while (!connections_.empty())
      cut(connections_.begin()->first, "");
  }
  if (is_closing_ && connections_.empty())
    self_->quit();
}

void broker::open() {
  for (auto& listener : settings_.listeners)
    doors_.push_back(self_->add_doorman(listener.release()));
  if (settings_.local_listener.is_open())
    local_door_ = doors_.emplace_back(self_->add_doorman(settings_.local_listener.release()));
  for (size_t index = 0; index < peers_.size(); ++index)
    redial(index, "");
  tick();
}

void broker::redial(size_t index, const std::string& failure) {
  auto& [other, delivered, queue, line, pause, is_dialling, ticks_until_dial] = peers_.at(index);
  if (!other.dial_at || is_closing_ || line || is_dialling || ticks_until_dial > 0)
    return;
  if (!failure.empty())
    settings_.dial_outcome(other.name, {fmt::format("node {} at {}: {}", other.name,
                                                    to_string(*other.dial_at), failure)});
  if (other.is_on_demand && queue.size() == 0)
    return;
  is_dialling = true;
  dialer_.dial_after(
      pause, *other.dial_at, dial_limit, trusted(),
      [index, us = self_->address()](dialer::result outcome) {
        caf::anon_send(caf::actor_cast<caf::actor>(us),
                       dial_result{index, std::make_shared<dialer::result>(std::move(outcome))});
      });
  pause = std::min(std::max(2 * pause, dial_pause_min), settings_.timing.tick / 2);
}

void broker::on(const dial_result& result) {
  auto& other = peers_.at(result.peer);
  auto& [socket, failure, is_refused] = *result.outcome;
  if (is_refused && !other.line) {
    other.ticks_until_dial = 2;
    settings_.dial_outcome(
        other.settings.name,
        {.failure = fmt::format("cannot join node {} at {}: {}", other.settings.name,
                                to_string(other.settings.dial_at.value()), failure),
         .is_refused = true});
  }
  if (!socket.is_open() || is_closing_ || other.line) {
    other.is_dialling = false;
    redial(result.peer, failure);
    return;
  }
  const auto id = self_->add_scribe(socket.release());
  connections_.try_emplace(id, self_, id, settings_.tls.get(), result.peer);
  read_from(id); // It opens the handshake.
}

void broker::on(const caf::io::new_connection_msg& arrival) {
  const auto id = arrival.handle;
  auto& line =
      connections_.try_emplace(id, self_, id, settings_.tls.get(), std::nullopt).first->second;
  if (is_closing_ || !screen(line, arrival.source == local_door_)) {
    cut(id, "");
    return;
  }
  strangers_.insert(line.objection ? strangers_.begin() : strangers_.end(), id);
  // The oldest, or those who keep silent could keep the members out.
  if (connections_.size() > peers_.size() + strangers_allowed()) {
    about_strangers_.warn(
        fmt::format("over {} callers have yet to say who they are, so the oldest are cut off",
                    strangers_allowed()));
    cut(strangers_.front(), "");
  } else if (strangers_.size() > 1 && !has_free_descriptors(descriptors_reserved)) {
    about_strangers_.warn("cut off a caller that has yet to say who it is: " + descriptor_advice());
    cut(strangers_.front(), "");
  }
}

// CAF would keep the socket for as long as it has bytes to write, and nobody may ever read them.
void broker::on(const caf::io::connection_closed_msg& closed) {
  if (connections_.contains(closed.handle))
    cut(closed.handle, "it hung up");
}

void broker::limit_strangers(const connection& line) {
  const auto held_by = [](const connection& next) {
    return next.frames.reader.buffered_bytes() + next.socket.unwritten_bytes();
  };
  if (line.is_established || held_by(line) < strangers_bytes_max / strangers_max)
    return;
  size_t held = 0;
  for (const auto& id : strangers_)
    held += held_by(connections_.at(id));
  if (held > strangers_bytes_max)
    throw protocol_error(
        fmt::format("callers' greetings are over the limit of {} MiB", strangers_bytes_max >> 20U));
}

void broker::cut(handle id, const std::string& why) {
  connections_.at(id).socket.cut();
  forget(id, why);
}

void broker::forget(handle id, const std::string& why) {
  const auto gone = connections_.extract(id);
  std::erase(strangers_, id);
  if (const auto index = gone ? gone.mapped().peer : std::nullopt) {
    auto& other = peers_.at(*index);
    if (other.line == id) {
      other.line.reset();
      other.queue.abandon_transfer();
    } else {
      other.is_dialling = false;
    }
    if (gone.mapped().is_dismissed) // It may be set right and started again.
      other.dial_pause = settings_.timing.timeout;
    redial(*index, why);
  }
  if (is_closing_ && connections_.empty())
    self_->quit();
}

void broker::tick() {
  const auto& timing = settings_.timing;
  remind_after(timing.tick, command::tick);
  regulate_doors();
  for (size_t index = 0; index < peers_.size(); ++index) {
    if (auto& ticks = peers_[index].ticks_until_dial; ticks > 0) {
      --ticks;
      redial(index, "");
    }
  }
  share_claim();
  for (const auto& id : handles()) {
    auto& line = connections_.at(id);
    // On a very slow link even one chunk outlasts the timeout, with the heartbeats stuck behind it.
    // Its bytes are as good a sign of life.
    if (line.silent_ticks == 0 && line.frames.reader.is_inside_tensor())
      for (const auto& [ends, last] : line.heartbeats)
        settings_.deliver(last);
    if (timing.outlasts(++line.silent_ticks, timing.timeout)) {
      if (!line.peer && !line.is_dismissed)
        complain(line, "cut off", "it has not said who it is within network.timeout");
      cut(id, "it does not answer");
    } else if (line.is_established && line.socket.unwritten_bytes() == 0 && !is_closing_) {
      line.frames.write(frame_kind::ping, {});
    }
  }
}

// A caller whom CAF cannot accept stays in the socket's queue, and CAF would try again without end.
void broker::regulate_doors() {
  const bool is_short = !doors_.empty() && !has_free_descriptors(2); // One is for `screen`.
  if (is_short) {
    about_members_.warn("cannot accept connections: " + descriptor_advice());
    while (!strangers_.empty())
      cut(strangers_.front(), "");
  }
  if (std::exchange(are_doors_shut_, is_short) == is_short)
    return;
  for (const auto& door : doors_)
    if (is_short)
      self_->halt(door);
    else
      self_->trigger(door);
}

void broker::close() {
  is_closing_ = true;
  remind_after(linger, command::quit);
  for (auto& other : peers_)
    other.queue.keep_only_urgent();
  for (const auto& id : handles())
    if (auto& line = connections_.at(id); line.is_established)
      pump(line);
    else
      cut(id, "");
}

// -- Writing --------------------------------------------------------------------------------------

void broker::on(outgoing& item) {
  const size_t index = homes_.at(head_of(item.message).to);
  auto& to = peers_.at(index);
  to.queue.add(std::move(item.message));
  if (to.line)
    pump(connections_.at(*to.line));
  else if (to.settings.is_on_demand)
    redial(index, "");
}

void broker::on(const caf::io::data_transferred_msg& progress) {
  if (const auto found = connections_.find(progress.handle); found != connections_.end()) {
    found->second.socket.note_unwritten(progress.remaining);
    pump(found->second);
  }
}

void broker::pump(connection& line) {
  while (line.is_established && line.socket.unwritten_bytes() == 0 &&
         peers_.at(line.peer.value()).queue.write_next(line.frames.bytes())) {
  }
  // Closing with unread input would reset the connection and could destroy the farewell. So we only
  // stop writing, and the other end closes once it has read everything.
  if ((is_closing_ || line.is_dismissed) && line.socket.unwritten_bytes() == 0)
    line.socket.stop_writing();
}

// -- Reading --------------------------------------------------------------------------------------

void broker::on(const caf::io::new_data_msg& data) {
  const auto found = connections_.find(data.handle);
  if (found == connections_.end())
    return;
  auto& line = found->second;
  if (line.is_dismissed) {
    line.ignored_bytes += data.buf.size();
    if (line.ignored_bytes > frame_bytes_max)
      cut(line.id, "");
    return;
  }
  if (line.is_established)
    line.silent_ticks = 0;
  line.socket.offer(data.buf);
  read_from(line.id);
}

void broker::read_from(handle id) {
  auto& line = connections_.at(id);
  const auto is_open = [&] { return connections_.contains(id) && !line.is_dismissed; };
  try {
    if (!line.is_ready && !line.frames.is_ready())
      return;
    if (!std::exchange(line.is_ready, true) && line.is_dialled)
      greet(line);
    while (auto item = is_open() ? line.frames.read() : std::nullopt)
      std::visit([&](auto& whole) { receive(line, whole); }, *item);
    if (connections_.contains(id))
      limit_strangers(line);
  } catch (const refusal& reason) {
    on_refusal(line, reason);
  } catch (const std::exception& failure) {
    if (!connections_.contains(id))
      return;
    complain(line, "closed a connection with", failure.what());
    cut(id, failure.what());
  }
}

void broker::receive(connection& line, packet& message) {
  const auto head = head_of(message);
  const auto home = homes_.find(head.from);
  if (home == homes_.end() || home->second != line.peer)
    throw protocol_error(fmt::format("it spoke as {}, which is not its own", to_string(head.from)));
  if (!settings_.is_local(head.to))
    throw protocol_error(fmt::format("it wrote to {}, which is not here", to_string(head.to)));
  auto& last = line.heartbeats[{head.from, head.to}];
  last = std::holds_alternative<heartbeat>(message) ? std::get<heartbeat>(message) : last;
  last.head = head;
  auto& delivered = peers_.at(home->second).delivered;
  if (delivered.is_full()) { // Any message is safe to lose.
    complain(line, "drops messages from",
             fmt::format("they come faster than they are used, and {} MiB of them wait",
                         delivered.bytes_max() >> 20U));
    return;
  }
  const size_t bytes = message_cost_bytes + encoded_size(message);
  settings_.deliver(std::move(message));
  delivered.add(head.to, bytes, settings_.send_token);
}

// -- Helpers --------------------------------------------------------------------------------------

// CAF 0.17 leaves a broker's mailbox open when it quits. A late message that named it as its
// sender, as even `delayed_anon_send` does, would lie there and keep it alive for good.
void broker::remind_after(duration pause, command order) {
  auto& clock = self_->clock();
  clock.schedule_message(clock.now() + pause, self_->ctrl(),
                         caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, order));
}

std::vector<broker::handle> broker::handles() const {
  std::vector<handle> all;
  all.reserve(connections_.size());
  for (const auto& [id, line] : connections_)
    all.push_back(id);
  return all;
}

std::string broker::describe(const connection& line) const {
  if (!line.peer) {
    const auto address = self_->remote_addr(line.id);
    return address.empty() ? "a caller" : "a caller from " + address;
  }
  const auto& other = peers_.at(*line.peer).settings;
  return "node " + other.name + (other.dial_at ? " at " + to_string(*other.dial_at) : "");
}

void broker::complain(const connection& line, std::string_view what, std::string_view why) {
  const bool is_known = line.peer || (line.is_ready && settings_.tls);
  (is_known ? about_members_ : about_strangers_)
      .warn(fmt::format("{} {}: {}", what, describe(line), why));
}

} // namespace starling::wire
