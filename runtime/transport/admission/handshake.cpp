// Who gets a connection: the broker's side of the hellos, and of an operator's request.

#include <fmt/format.h>

#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/routes/broker.hpp>
#include <starling/runtime/transport/sockets/socket_owner.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling::wire {
namespace {

/// A node's connection that has missed so many pings gives way to a new process of that name.
constexpr int64_t contested_ticks_max = 3;

} // namespace

trust broker::trusted() const {
  return settings_.tls || settings_.is_insecure ? trust::everyone : trust::own_user;
}

/// Returns whether to hear the caller at all. A caller by TCP who is refused is told why.
bool broker::screen(connection& line, bool is_local) {
  const auto socket = static_cast<int>(line.id.id());
  try {
    if (is_local || trusted() == trust::own_user)
      line.objection = objection_to_caller(socket);
    return !is_local || !line.objection;
  } catch (const std::system_error&) {
    regulate_doors();
    return false;
  }
}

// A hello tells the run's settings, so it goes only to the node that was meant.
void broker::greet(connection& line) {
  const auto certified = line.frames.identity();
  const auto& name = peers_.at(line.peer.value()).settings.name;
  if (const auto objection = certified ? objection_to_identity(*certified, name) : std::nullopt) {
    line.frames.write(frame_kind::refusal, *objection);
    give_up(line, *objection);
  } else {
    line.frames.write(frame_kind::hello, hello_);
  }
}

void broker::receive(connection& line, const greeting& frame) {
  using enum frame_kind;
  const std::string_view text(frame.payload.data(), frame.payload.size());
  const bool is_refusal = frame.kind == refusal || frame.kind == taken;
  share_claim();
  if (line.is_established && frame.kind == frame_kind::hello && settings_.run) {
    hear_claim(line, decode_hello(frame.payload));
    return;
  }
  if (line.is_established || frame.kind == answer || (frame.kind == request && line.is_dialled))
    throw protocol_error("it spoke out of turn");
  if (is_refusal && !line.is_dialled)
    throw protocol_error("it refuses this node: " + config::printable(text));
  if (line.objection)
    refuse(line, *line.objection);
  else if (is_refusal)
    give_up(line, config::printable(text, 1000), frame.kind == taken);
  else if (frame.kind == request)
    answer_operator(line, text);
  else if (line.is_dialled)
    check_answer(line, decode_hello(frame.payload));
  else
    check_caller(line, decode_hello(frame.payload));
}

void broker::on_refusal(connection& line, const refusal& reason) {
  if (line.is_dialled) {
    give_up(line, reason.what());
  } else if (line.is_established) {
    cut(line.id, reason.what());
  } else {
    complain(line, "refused", reason.what());
    line.frames.reply_to(reason);
    dismiss(line);
  }
}

void broker::check_answer(connection& line, const hello& theirs) {
  const size_t index = line.peer.value();
  if (const auto difference = first_difference(settings_.self, theirs))
    give_up(line, *difference);
  else if (theirs.node != peers_.at(index).settings.name)
    give_up(line, fmt::format("that address is node {}'s; correct it", theirs.node));
  else if (has_better_line(peers_.at(index), theirs, true))
    cut(line.id, "");
  else
    establish(line, index, theirs);
}

void broker::check_caller(connection& line, const hello& theirs) {
  const auto caller = std::ranges::find_if(peers_, [&](const peer_state& other) {
    return other.settings.name == theirs.node &&
           (!other.settings.dial_at || other.settings.is_on_demand);
  });
  const bool is_expected = caller != peers_.end();
  const auto unexpected = fmt::format(
      "no node {} is expected to dial {}; check its --name, or restart all nodes with its file",
      theirs.node, settings_.self.node);
  std::optional<std::string> objection;
  // Before the settings are compared, since that tells of them.
  if (const auto certified = line.frames.identity();
      certified && theirs.version == protocol_version)
    objection = is_expected ? objection_to_identity(*certified, theirs.node, caller->settings.group)
                            : unexpected;
  if (!objection)
    objection = first_difference(settings_.self, theirs);
  if (objection || !is_expected) {
    refuse(line, objection.value_or(unexpected));
  } else if (is_held_by_another(*caller, theirs)) {
    refuse(line,
           fmt::format("node {} is running already; stop it, or use another --name", theirs.node),
           frame_kind::taken);
  } else if (has_better_line(*caller, theirs, false)) {
    cut(line.id, "");
  } else if (!caller->line && strangers_.size() == 1 &&
             !has_free_descriptors(descriptors_reserved)) {
    refuse(line, fmt::format("node {} has no room for node {}: {}", settings_.self.node,
                             theirs.node, descriptor_advice()));
  } else {
    line.frames.write(frame_kind::hello, hello_);
    establish(line, static_cast<size_t>(caller - peers_.begin()), theirs);
  }
}

void broker::answer_operator(connection& line, std::string_view request) {
  const auto certified = line.frames.identity();
  if (const auto objection =
          certified ? objection_to_identity(*certified, config::operator_name) : std::nullopt) {
    refuse(line, *objection);
    return;
  }
  if (!settings_.answer || request.size() > request_bytes_max)
    throw protocol_error("it sent a request that cannot be answered");
  const auto text = settings_.answer(request);
  for (std::span<const char> rest = text; !rest.empty();)
    line.frames.write(frame_kind::answer, take(rest, chunk_bytes));
  line.frames.write(frame_kind::answer, {});
  dismiss(line);
}

void broker::give_up(connection& line, const std::string& reason, bool is_name_taken) {
  line.is_dismissed = true;
  settings_.dial_outcome(peers_.at(line.peer.value()).settings.name,
                         {.failure = fmt::format("cannot join {}: {}", describe(line), reason),
                          .is_refused = true,
                          .is_name_taken = is_name_taken});
  cut(line.id, "");
}

void broker::refuse(connection& line, const std::string& reason, frame_kind kind) {
  complain(line, "refused", reason);
  line.frames.write(kind, reason);
  dismiss(line);
}

void broker::dismiss(connection& line) {
  line.is_dismissed = true;
  pump(line);
}

/// When two nodes have dialled each other, both must keep the same connection.
bool broker::has_better_line(const peer_state& seat, const hello& theirs, bool is_dialled) const {
  if (!seat.line)
    return false;
  const auto& holder = connections_.at(*seat.line);
  return holder.instance == theirs.instance && holder.is_dialled != is_dialled &&
         holder.is_dialled == seat.settings.yields;
}

bool broker::is_held_by_another(const peer_state& seat, const hello& theirs) const {
  if (!seat.line)
    return false;
  const auto& holder = connections_.at(*seat.line);
  return holder.instance != theirs.instance && holder.silent_ticks <= contested_ticks_max;
}

void broker::establish(connection& line, size_t index, const hello& theirs) {
  auto& other = peers_.at(index);
  if (other.line)
    cut(*other.line, "");
  std::erase(strangers_, line.id);
  other.is_dialling &= !line.is_dialled;
  line.peer = index;
  line.is_established = true;
  line.instance = theirs.instance;
  line.silent_ticks = 0;
  line.frames.reader.accept_messages(other.settings.tensor_bytes_max);
  other.line = line.id;
  other.dial_pause = dial_pause_min;
  settings_.dial_outcome(other.settings.name, {});
  if (settings_.run) {
    hear_claim(line, theirs);
    send_claim(line); // It may have changed since this node's hello.
  }
  pump(line);
}

void broker::hear_claim(const connection& line, const hello& theirs) {
  const auto& other = peers_.at(line.peer.value()).settings;
  if (std::ranges::any_of(other.members, [](member who) { return who.kind != role::worker; }))
    settings_.run->hear(other.name, theirs.run);
  share_claim();
}

// At once, so that an id crosses a graph of peers ahead of the messages that let them start.
void broker::share_claim() {
  const auto claim = settings_.run ? settings_.run->claim() : run_claim{};
  if (claim == settings_.self.run)
    return;
  settings_.self.run = claim;
  hello_ = encode_hello(settings_.self);
  for (auto& [id, line] : connections_)
    send_claim(line);
}

void broker::send_claim(connection& line) const {
  if (line.is_established && !is_closing_ && settings_.self.run != run_claim{})
    line.frames.write(frame_kind::hello, encode_hello({.run = settings_.self.run}));
}

} // namespace starling::wire
