// The broker's handshake: the exchange of hellos, or an operator's request and its answer.

#include <fmt/format.h>

#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/routes/broker.hpp>
#include <starling/runtime/transport/sockets/socket_owner.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling::wire {
namespace {

/// A node's connection that has been silent for so many ticks gives way to a new process of that
/// name.
constexpr int64_t contested_ticks_max = 3;

} // namespace

trust broker::trusted() const {
  return settings_.tls || settings_.is_insecure ? trust::everyone : trust::own_user;
}

/// Returns whether to hear the caller at all. A caller by TCP who is refused is told why.
bool broker::screen(connection& conn, bool is_local) {
  try {
    if (is_local || trusted() == trust::own_user)
      conn.objection = objection_to_caller(socket_of(conn.id));
    return !is_local || !conn.objection;
  } catch (const std::system_error&) {
    regulate_listeners();
    return false;
  }
}

// A hello tells the run's settings, so it goes only to the node that was meant.
void broker::greet(connection& conn) {
  const auto certified = conn.frames.identity();
  const auto& name = remotes_.at(conn.remote.value()).node.name;
  if (const auto objection = certified ? objection_to_identity(*certified, name) : std::nullopt) {
    conn.frames.write(frame_kind::refusal, *objection);
    give_up(conn, *objection);
  } else {
    conn.frames.write(frame_kind::hello, hello_);
  }
}

void broker::receive(connection& conn, const handshake_frame& frame) {
  using enum frame_kind;
  const std::string_view text(frame.payload.data(), frame.payload.size());
  const bool is_refusal = frame.kind == refusal || frame.kind == taken;
  share_claim();
  if (conn.is_established && frame.kind == frame_kind::hello && settings_.run) {
    hear_claim(conn, decode_hello(frame.payload));
    return;
  }
  if (conn.is_established || frame.kind == answer || (frame.kind == request && conn.is_dialled))
    throw protocol_error("it spoke out of turn");
  if (is_refusal && !conn.is_dialled)
    throw protocol_error("it refuses this node: " + config::printable(text));
  if (conn.objection)
    refuse(conn, *conn.objection);
  else if (is_refusal)
    give_up(conn, config::printable(text, 1000), frame.kind == taken);
  else if (frame.kind == request)
    answer_operator(conn, text);
  else if (conn.is_dialled)
    check_answer(conn, decode_hello(frame.payload));
  else
    check_caller(conn, decode_hello(frame.payload));
}

void broker::on_refusal(connection& conn, const refusal& reason) {
  if (conn.is_dialled) {
    give_up(conn, reason.what());
  } else if (conn.is_established) {
    cut(conn.id, reason.what());
  } else {
    complain(conn, "refused", reason.what());
    conn.frames.reply_to(reason);
    dismiss(conn);
  }
}

void broker::check_answer(connection& conn, const hello& theirs) {
  const size_t index = conn.remote.value();
  if (const auto difference = first_difference(settings_.self, theirs))
    give_up(conn, *difference);
  else if (theirs.node != remotes_.at(index).node.name)
    give_up(conn, fmt::format("that address is node {}'s; correct it", theirs.node));
  else if (has_better_connection(remotes_.at(index), theirs, true))
    cut(conn.id, "");
  else
    establish(conn, index, theirs);
}

void broker::check_caller(connection& conn, const hello& theirs) {
  const auto [objection, is_postponed] =
      settings_.admit(settings_.self, theirs, conn.frames.identity());
  const auto caller = std::ranges::find_if(
      remotes_, [&](const remote_state& other) { return other.node.name == theirs.node; });
  if (objection) {
    refuse(conn, *objection);
  } else if (is_postponed || caller == remotes_.end() ||
             has_better_connection(*caller, theirs, false)) {
    cut(conn.id, "");
  } else if (is_held_by_another(*caller, theirs)) {
    refuse(conn,
           fmt::format("node {} is running already; stop it, or use another --name", theirs.node),
           frame_kind::taken);
  } else if (!caller->established && pending_.size() == 1 &&
             !has_free_descriptors(descriptors_reserved)) {
    refuse(conn, fmt::format("node {} has no room for node {}: {}", settings_.self.node,
                             theirs.node, descriptor_advice()));
  } else {
    conn.frames.write(frame_kind::hello, hello_);
    establish(conn, static_cast<size_t>(caller - remotes_.begin()), theirs);
  }
}

void broker::answer_operator(connection& conn, std::string_view request) {
  const auto certified = conn.frames.identity();
  if (const auto objection =
          certified ? objection_to_identity(*certified, config::operator_name) : std::nullopt) {
    refuse(conn, *objection);
    return;
  }
  if (!settings_.answer || request.size() > request_bytes_max)
    throw protocol_error("it sent a request that cannot be answered");
  const auto text = settings_.answer(request);
  for (std::span<const char> rest = text; !rest.empty();)
    conn.frames.write(frame_kind::answer, take(rest, chunk_bytes));
  conn.frames.write(frame_kind::answer, {});
  dismiss(conn);
}

void broker::give_up(connection& conn, const std::string& reason, bool is_name_taken) {
  conn.is_dismissed = true;
  settings_.dial_outcome(remotes_.at(conn.remote.value()).node.name,
                         {.failure = fmt::format("cannot join {}: {}", describe(conn), reason),
                          .is_refused = true,
                          .is_name_taken = is_name_taken});
  cut(conn.id, "");
}

void broker::refuse(connection& conn, const std::string& reason, frame_kind kind) {
  complain(conn, "refused", reason);
  conn.frames.write(kind, reason);
  dismiss(conn);
}

void broker::dismiss(connection& conn) {
  conn.is_dismissed = true;
  pump(conn);
}

/// When two nodes have dialled each other, both must keep the same connection.
bool broker::has_better_connection(const remote_state& other, const hello& theirs,
                                   bool is_dialled) const {
  if (!other.established)
    return false;
  const auto& holder = connections_.at(*other.established);
  return other.traffic.instance() == theirs.instance && holder.is_dialled != is_dialled &&
         holder.is_dialled == other.node.yields;
}

bool broker::is_held_by_another(const remote_state& other, const hello& theirs) const {
  if (!other.established)
    return false;
  const auto& holder = connections_.at(*other.established);
  return other.traffic.instance() != theirs.instance && holder.silent_ticks <= contested_ticks_max;
}

void broker::establish(connection& conn, size_t index, const hello& theirs) {
  auto& other = remotes_.at(index);
  if (other.established)
    cut(*other.established, "");
  pending_.remove(conn);
  other.is_dialling &= !conn.is_dialled;
  conn.remote = index;
  conn.is_established = true;
  conn.silent_ticks = 0;
  other.traffic.connect(theirs.instance);
  conn.frames.reader.accept_messages(other.traffic.incoming);
  other.established = conn.id;
  other.dial_pause = dial_pause_min;
  settings_.dial_outcome(other.node.name, {});
  settings_.greeted(other.node.name, theirs);
  if (settings_.run) {
    hear_claim(conn, theirs);
    send_claim(conn); // It may have changed since this node's hello.
  }
  pump(conn);
}

void broker::hear_claim(const connection& conn, const hello& theirs) {
  const auto& other = remotes_.at(conn.remote.value()).node;
  if (std::ranges::any_of(other.members, [](member who) { return who.kind != role::worker; }))
    settings_.run->hear(other.name, theirs.run);
  share_claim();
}

// A new claim is sent at once, so that the run's id crosses a graph of peers ahead of the messages
// that let them start.
void broker::share_claim() {
  const auto claim = settings_.run ? settings_.run->claim() : run_claim{};
  if (claim == settings_.self.run)
    return;
  settings_.self.run = claim;
  hello_ = encode_hello(settings_.self);
  for (auto& [id, conn] : connections_)
    send_claim(conn);
}

void broker::send_claim(connection& conn) const {
  if (conn.is_established && !is_closing_ && settings_.self.run != run_claim{})
    conn.frames.write(frame_kind::hello, encode_hello({.run = settings_.self.run}));
}

} // namespace starling::wire
