#pragma once

#include <deque>

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/io/broker.hpp>

#include <starling/runtime/transport/admission/complaints.hpp>
#include <starling/runtime/transport/admission/limits.hpp>
#include <starling/runtime/transport/frames/frame_stream.hpp>
#include <starling/runtime/transport/frames/outbox.hpp>
#include <starling/runtime/transport/routes/endpoint.hpp>
#include <starling/runtime/transport/sockets/dialer.hpp>
#include <starling/runtime/transport/sockets/scribe_stream.hpp>

namespace starling::wire {

/// How long farewells get to leave.
constexpr duration linger = std::chrono::seconds(1);
constexpr duration dial_pause_min = std::chrono::milliseconds(20);

struct outgoing {
  packet message;
};

struct dial_result {
  size_t remote;
  std::shared_ptr<dialer::result> outcome; ///< CAF wants to be able to copy a message.
};

enum class command : uint8_t { open, tick, close, quit };

/// The state behind an endpoint. It runs on CAF's I/O thread, so it only moves bytes.
class broker {
public:
  broker(caf::io::broker* self, endpoint_settings settings);

  void on(command order);
  void on(outgoing& item);
  void on(const dial_result& result);
  void on(const caf::io::new_connection_msg& arrival);
  void on(const caf::io::new_data_msg& data);
  void on(const caf::io::data_transferred_msg& progress);
  void on(const caf::io::connection_closed_msg& closed);

private:
  using handle = caf::io::connection_handle;

  struct connection {
    connection(caf::io::broker* self, handle own, const tls_context* tls,
               std::optional<size_t> dialled)
        : id(own),
          socket(self, own),
          frames(socket, tls, dialled.has_value()),
          remote(dialled),
          is_dialled(dialled.has_value()) {}

    handle id;
    scribe_stream socket;
    frame_stream frames;
    std::optional<size_t> remote; ///< Known at once if we dialled, else after its hello.
    bool is_dialled;              ///< By us.
    bool is_ready = false;        ///< For frames.
    bool is_established = false;
    bool is_dismissed = false;            ///< It has been refused or answered, and is to hang up.
    std::optional<std::string> objection; ///< To the caller's user, whatever the caller says.
    uint64_t instance = 0;
    size_t ignored_bytes = 0;
    int64_t silent_ticks = 0; ///< During the handshake, bytes do not reset it.
    /// For each pair of actors, the last heartbeat in the last envelope.
    std::map<std::pair<member, member>, heartbeat> heartbeats;
  };

  struct remote_state {
    remote_node settings;
    backlog delivered;
    outbox queue;
    std::optional<handle> conn;
    duration dial_pause{};
    bool is_dialling = false;
    int64_t ticks_until_dial = 0; ///< After a dial that was refused.
  };

  // broker.cpp
  void open();
  void tick();
  void close();
  void regulate_listeners();
  void redial(size_t index, const std::string& failure);
  void cut(handle id, const std::string& why);
  void forget(handle id, const std::string& why);
  void pump(connection& conn);
  void read_from(handle id);
  void receive(connection& conn, packet& message);
  void limit_pending(const connection& conn);
  void remind_after(duration pause, command order);
  std::vector<handle> handles() const;
  std::string describe(const connection& conn) const;
  void complain(const connection& conn, std::string_view what, std::string_view why);

  // handshake.cpp
  trust trusted() const;
  bool screen(connection& conn, bool is_local);
  void greet(connection& conn);
  void receive(connection& conn, const greeting& frame);
  void on_refusal(connection& conn, const refusal& reason);
  void check_answer(connection& conn, const hello& theirs);
  void check_caller(connection& conn, const hello& theirs);
  void answer_operator(connection& conn, std::string_view request);
  void give_up(connection& conn, const std::string& reason, bool is_name_taken = false);
  void refuse(connection& conn, const std::string& reason, frame_kind kind = frame_kind::refusal);
  void dismiss(connection& conn);
  bool has_better_connection(const remote_state& other, const hello& theirs, bool is_dialled) const;
  bool is_held_by_another(const remote_state& other, const hello& theirs) const;
  void establish(connection& conn, size_t index, const hello& theirs);
  void hear_claim(const connection& conn, const hello& theirs);
  void share_claim();
  void send_claim(connection& conn) const;

  caf::io::broker* self_;
  endpoint_settings settings_;
  std::vector<char> hello_;
  std::vector<remote_state> remotes_;
  std::map<member, size_t> homes_;
  std::map<handle, connection> connections_;
  std::deque<handle> pending_; ///< Callers that are not established, in the order of cutting off.
  std::vector<caf::io::accept_handle> listeners_;
  caf::io::accept_handle local_listener_;
  bool are_listeners_paused_ = false;
  dialer dialer_;
  bool is_closing_ = false;
  complaints about_callers_;
  complaints about_members_;
};

} // namespace starling::wire

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::outgoing)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::dial_result)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(starling::wire::command)
