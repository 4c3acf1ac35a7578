#include <utility>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/io/broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/send.hpp>
#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/fork_guard.hpp>
#include <starling/runtime/log.hpp>
#include <starling/runtime/wire/dialer.hpp>
#include <starling/runtime/wire/endpoint.hpp>
#include <starling/runtime/wire/frame_reader.hpp>
#include <starling/runtime/wire/outbox.hpp>

namespace starling::wire {
namespace {

struct outgoing {
  packet message;
};

struct dial_result {
  size_t peer;
  std::shared_ptr<file_descriptor> socket; ///< CAF wants to be able to copy a message.
  std::string failure;
};

enum class command : uint8_t { open, tick, close, quit };

} // namespace
} // namespace starling::wire

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::outgoing)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::dial_result)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::command)

namespace starling::wire {
namespace {

using namespace std::chrono_literals;
using handle = caf::io::connection_handle;

/// How far writing may run ahead of the socket. It is all that an urgent message waits behind.
constexpr size_t window_bytes = chunk_bytes;
constexpr size_t greeting_read_bytes = 4096;
constexpr size_t strangers_max = 512;
constexpr duration linger = 1s;
constexpr duration dial_limit = 4s;
constexpr duration dial_pause_min = 20ms;
/// A node's connection that has missed so many pings gives way to a new process of that name.
constexpr int64_t contested_ticks_max = 3;

struct connection {
  std::optional<size_t> peer; ///< Known at once if we dialled, else after its hello.
  bool is_dialled = false;    ///< By us.
  bool is_established = false;
  bool is_refused = false;
  uint64_t instance = 0;
  frame_reader reader;
  size_t unwritten_bytes = 0;
  int64_t silent_ticks = 0; ///< During the handshake, bytes do not reset it.
  /// For each pair of actors, the last heartbeat in the last envelope.
  std::map<std::pair<member, member>, heartbeat> heartbeats;
};

struct peer_state {
  peer settings;
  outbox queue;
  std::optional<handle> line;
  duration dial_pause{};
  bool is_dialling = false;
};

/// The state of the broker. It runs on CAF's I/O thread, so it only moves bytes.
class broker {
public:
  broker(caf::io::broker* self, endpoint_settings settings)
      : self_(self), settings_(std::move(settings)), hello_(encode_hello(settings_.self)) {
    for (auto& next : std::exchange(settings_.peers, {})) {
      for (const auto who : next.members)
        homes_[who] = peers_.size();
      peers_.push_back({.settings = std::move(next)});
    }
  }

  void on(command order) {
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

  void on(outgoing& item) {
    const size_t index = homes_.at(head_of(item.message).to);
    auto& to = peers_.at(index);
    to.queue.add(std::move(item.message));
    if (to.line)
      pump(*to.line);
    else if (to.settings.is_on_demand)
      redial(index, "");
  }

  void on(const dial_result& result) {
    auto& other = peers_.at(result.peer);
    if (!result.socket->is_open() || is_closing_ || other.line) {
      other.is_dialling = false;
      redial(result.peer, result.failure);
      return;
    }
    const auto id = self_->add_scribe(result.socket->release());
    auto& line = adopt(id);
    line.peer = result.peer;
    line.is_dialled = true;
    write(id, frame_kind::hello, hello_);
  }

  void on(const caf::io::new_connection_msg& arrival) {
    adopt(arrival.handle);
    if (is_closing_ || connections_.size() > peers_.size() + strangers_max)
      cut(arrival.handle, "");
  }

  void on(const caf::io::new_data_msg& data) {
    std::span<const char> bytes = data.buf;
    try {
      while (!bytes.empty() && connections_.contains(data.handle)) {
        auto& line = connections_.at(data.handle);
        if (line.is_refused)
          return;
        if (line.is_established)
          line.silent_ticks = 0;
        if (auto item = line.reader.read(bytes))
          std::visit([&](auto& whole) { receive(data.handle, line, whole); }, *item);
      }
    } catch (const std::exception& failure) {
      warn(fmt::format("closed a connection with {}: {}", describe(data.handle), failure.what()));
      cut(data.handle, failure.what());
    }
  }

  void on(const caf::io::data_transferred_msg& progress) {
    if (const auto found = connections_.find(progress.handle); found != connections_.end()) {
      found->second.unwritten_bytes = progress.remaining;
      pump(progress.handle);
    }
  }

  void on(const caf::io::connection_closed_msg& closed) { forget(closed.handle, "it hung up"); }

private:
  // -- Connections --------------------------------------------------------------------------------

  void open() {
    for (auto& listener : settings_.listeners)
      self_->add_doorman(listener.release());
    for (size_t index = 0; index < peers_.size(); ++index)
      redial(index, "");
    tick();
  }

  void redial(size_t index, const std::string& failure) {
    auto& [other, queue, line, pause, is_dialling] = peers_.at(index);
    if (!other.dial_at || is_closing_ || line || is_dialling)
      return;
    if (!failure.empty())
      settings_.dial_outcome(other.name, {fmt::format("node {} at {}: {}", other.name,
                                                      to_string(*other.dial_at), failure)});
    if (other.is_on_demand && queue.size() == 0)
      return;
    is_dialling = true;
    dialer_.dial_after(
        pause, *other.dial_at, dial_limit,
        [index, us = self_->address()](file_descriptor socket, std::string why) {
          caf::anon_send(caf::actor_cast<caf::actor>(us),
                         dial_result{index, std::make_shared<file_descriptor>(std::move(socket)),
                                     std::move(why)});
        });
    pause = std::min(std::max(2 * pause, dial_pause_min), settings_.beat.tick / 2);
  }

  connection& adopt(handle line) {
    // The kernel would otherwise queue megabytes, which nothing could overtake or replace.
    const int unsent_max = 2 * chunk_bytes;
    setsockopt(socket_of(line), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_max, sizeof(unsent_max));
    keep_from_forks(socket_of(line));
    self_->ack_writes(line, true);
    self_->configure_read(line, caf::io::receive_policy::at_most(greeting_read_bytes));
    return connections_[line];
  }

  /// CAF's own close would wait for a frozen peer to read what is unsent.
  void cut(handle line, const std::string& why) {
    shutdown(socket_of(line), SHUT_RDWR);
    self_->close(line);
    forget(line, why);
  }

  void forget(handle line, const std::string& why) {
    const auto gone = connections_.extract(line);
    if (const auto index = gone ? gone.mapped().peer : std::nullopt) {
      auto& other = peers_.at(*index);
      if (other.line == line) {
        other.line.reset();
        other.queue.abandon_transfer();
      } else {
        other.is_dialling = false;
      }
      if (gone.mapped().is_refused) // It may be set right and started again.
        other.dial_pause = settings_.beat.timeout;
      redial(*index, why);
    }
    if (is_closing_ && connections_.empty())
      self_->quit();
  }

  void tick() {
    self_->delayed_send(self_, settings_.beat.tick, command::tick);
    for (const auto& id : handles()) {
      auto& line = connections_.at(id);
      if (line.silent_ticks == 0 && line.reader.is_inside_tensor())
        vouch_for_senders(line);
      if (settings_.beat.outlasts(++line.silent_ticks, settings_.beat.timeout))
        cut(id, "it does not answer");
      else if (line.is_established && line.unwritten_bytes == 0 && !is_closing_)
        write(id, frame_kind::ping, {});
    }
  }

  /// On a very slow link even one chunk outlasts the timeout, with the heartbeats stuck behind it.
  /// Its bytes are as good a sign of life.
  void vouch_for_senders(const connection& line) const {
    for (const auto& [ends, last] : line.heartbeats)
      settings_.deliver(last);
  }

  void close() {
    is_closing_ = true;
    self_->delayed_send(self_, linger, command::quit);
    for (auto& other : peers_)
      other.queue.keep_only_urgent();
    for (const auto& id : handles())
      if (connections_.at(id).is_established)
        pump(id);
      else
        cut(id, "");
  }

  // -- Writing ------------------------------------------------------------------------------------

  void write(handle line, frame_kind kind, std::span<const char> payload) {
    append_frame(self_->wr_buf(line), kind, payload);
    connections_.at(line).unwritten_bytes += frame_header_bytes + payload.size();
    self_->flush(line);
  }

  void pump(handle id) {
    auto& line = connections_.at(id);
    if (!line.is_established || !line.peer)
      return;
    auto& out = self_->wr_buf(id);
    const size_t before = out.size();
    const auto has_room = [&] { return line.unwritten_bytes + out.size() - before < window_bytes; };
    while (has_room() && peers_.at(*line.peer).queue.write_next(out)) {
    }
    line.unwritten_bytes += out.size() - before;
    self_->flush(id);
    // Closing with unread input would reset the connection and could destroy the farewell. So we
    // only stop writing, and the other end closes once it has read everything.
    if (is_closing_ && line.unwritten_bytes == 0)
      shutdown(socket_of(id), SHUT_WR);
  }

  // -- Reading ------------------------------------------------------------------------------------

  void receive(handle /*id*/, connection& line, packet& message) {
    const auto& head = head_of(message);
    if (const auto home = homes_.find(head.from); home == homes_.end() || home->second != line.peer)
      throw protocol_error(
          fmt::format("it spoke as {}, which is not its own", to_string(head.from)));
    if (!settings_.is_local(head.to))
      throw protocol_error(fmt::format("it wrote to {}, which is not here", to_string(head.to)));
    auto& last = line.heartbeats[{head.from, head.to}];
    last = std::holds_alternative<heartbeat>(message) ? std::get<heartbeat>(message) : last;
    last.head = head;
    settings_.deliver(std::move(message));
  }

  void receive(handle id, connection& line, const greeting& frame) {
    if (line.is_established || (frame.kind != frame_kind::hello && !line.peer))
      throw protocol_error("it spoke out of turn");
    if (frame.kind != frame_kind::hello)
      give_up(id, config::printable({frame.payload.data(), frame.payload.size()}, 1000),
              frame.kind == frame_kind::taken);
    else if (line.peer)
      check_answer(id, *line.peer, decode_hello(frame.payload));
    else
      check_caller(id, decode_hello(frame.payload));
  }

  // -- The handshake ------------------------------------------------------------------------------

  void check_answer(handle id, size_t index, const hello& theirs) {
    if (const auto difference = first_difference(settings_.self, theirs))
      give_up(id, *difference);
    else if (theirs.node != peers_.at(index).settings.name)
      give_up(id, fmt::format("that address is node {}'s; correct it", theirs.node));
    else if (has_better_line(peers_.at(index), theirs, true))
      cut(id, "");
    else
      establish(id, index, theirs);
  }

  void give_up(handle id, const std::string& reason, bool is_name_taken = false) {
    auto& line = connections_.at(id);
    line.is_refused = true;
    const auto failure = fmt::format("cannot join {}: {}", describe(id), reason);
    settings_.dial_outcome(
        peers_.at(line.peer.value()).settings.name,
        {.failure = failure, .is_refused = true, .is_name_taken = is_name_taken});
    cut(id, "");
  }

  void check_caller(handle id, const hello& theirs) {
    const auto caller = std::ranges::find_if(peers_, [&](const peer_state& other) {
      return other.settings.name == theirs.node &&
             (!other.settings.dial_at || other.settings.is_on_demand);
    });
    auto objection = first_difference(settings_.self, theirs);
    if (!objection && caller == peers_.end())
      objection = fmt::format("no node {} is expected to dial here; check its --name", theirs.node);
    const bool is_taken = !objection && is_held_by_another(*caller, theirs);
    if (is_taken)
      objection =
          fmt::format("node {} is running already; stop it, or use another --name", theirs.node);
    if (objection) {
      warn(fmt::format("refused {}: {}", describe(id), *objection));
      connections_.at(id).is_refused = true; // It hangs up when it has read why.
      write(id, is_taken ? frame_kind::taken : frame_kind::refusal, *objection);
      return;
    }
    if (has_better_line(*caller, theirs, false)) {
      cut(id, "");
      return;
    }
    write(id, frame_kind::hello, hello_);
    establish(id, static_cast<size_t>(caller - peers_.begin()), theirs);
  }

  /// When two nodes have dialled each other, both must keep the same connection.
  bool has_better_line(const peer_state& seat, const hello& theirs, bool is_dialled) const {
    if (!seat.line)
      return false;
    const auto& holder = connections_.at(*seat.line);
    return holder.instance == theirs.instance && holder.is_dialled != is_dialled &&
           holder.is_dialled == seat.settings.yields;
  }

  bool is_held_by_another(const peer_state& seat, const hello& theirs) const {
    if (!seat.line)
      return false;
    const auto& holder = connections_.at(*seat.line);
    return holder.instance != theirs.instance && holder.silent_ticks <= contested_ticks_max;
  }

  void establish(handle id, size_t index, const hello& theirs) {
    if (const auto old = peers_.at(index).line)
      cut(*old, "");
    auto& line = connections_.at(id);
    peers_.at(index).is_dialling &= !line.is_dialled;
    line.peer = index;
    line.is_established = true;
    line.instance = theirs.instance;
    line.silent_ticks = 0;
    line.reader.accept_messages(peers_.at(index).settings.tensor_bytes_max);
    self_->configure_read(id, caf::io::receive_policy::at_most(chunk_bytes));
    peers_.at(index).line = id;
    peers_.at(index).dial_pause = dial_pause_min;
    settings_.dial_outcome(peers_.at(index).settings.name, {});
    pump(id);
  }

  // -- Helpers ------------------------------------------------------------------------------------

  /// In CAF's default multiplexer, a handle's id is its socket.
  static int socket_of(handle line) { return static_cast<int>(line.id()); }

  std::vector<handle> handles() const {
    std::vector<handle> all;
    all.reserve(connections_.size());
    for (const auto& [id, line] : connections_)
      all.push_back(id);
    return all;
  }

  std::string describe(handle id) {
    const auto index = connections_.at(id).peer;
    if (!index)
      return "a caller from " + self_->remote_addr(id);
    const auto& other = peers_.at(*index).settings;
    return "node " + other.name + (other.dial_at ? " at " + to_string(*other.dial_at) : "");
  }

  /// Something that keeps knocking is reported once.
  void warn(const std::string& text) {
    if (std::exchange(last_warning_, text) != text)
      logger().warn("{}", text);
  }

  caf::io::broker* self_;
  endpoint_settings settings_;
  std::vector<char> hello_;
  std::vector<peer_state> peers_;
  std::map<member, size_t> homes_;
  std::map<handle, connection> connections_;
  dialer dialer_;
  bool is_closing_ = false;
  std::string last_warning_;
};

} // namespace

endpoint::endpoint(caf::actor_system& system, endpoint_settings settings) {
  namespace io = caf::io;
  auto given = std::make_shared<endpoint_settings>(std::move(settings));
  broker_ = system.middleman().spawn_broker([given](io::broker* self) -> caf::behavior {
    const auto state = std::make_shared<broker>(self, std::move(*given));
    return {
        [state](command order) { state->on(order); },
        [state](outgoing& item) { state->on(item); },
        [state](const dial_result& result) { state->on(result); },
        [state](const io::new_data_msg& data) { state->on(data); },
        [state](const io::data_transferred_msg& progress) { state->on(progress); },
        [state](const io::new_connection_msg& arrival) { state->on(arrival); },
        [state](const io::connection_closed_msg& closed) { state->on(closed); },
        [](const io::acceptor_closed_msg&) {},
    };
  });
  auto ended = std::make_shared<std::promise<void>>();
  closed_ = ended->get_future();
  broker_->attach_functor([ended] { ended->set_value(); });
}

void endpoint::open() {
  caf::anon_send(broker_, command::open);
}

void endpoint::close() {
  if (!closed_.valid())
    return;
  caf::anon_send(broker_, command::close);
  std::exchange(closed_, {}).wait_for(2 * linger);
}

void endpoint::carry(packet message) {
  // Here, on the sender's thread, so that the I/O thread never waits for a GPU.
  for_each_tensor(message, [](tensor& values) { values = values.to({}); });
  caf::anon_send(broker_, outgoing{std::move(message)});
}

} // namespace starling::wire
