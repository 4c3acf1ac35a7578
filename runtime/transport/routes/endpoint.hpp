#pragma once

#include <functional>
#include <future>

#include <caf/actor.hpp>
#include <caf/fwd.hpp>

#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/admission/admission.hpp>
#include <starling/runtime/transport/routes/backlog.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling::wire {

/// How an attempt to reach a node has ended.
struct dial_status {
  std::string failure;        ///< Empty if it has succeeded.
  bool is_refused = false;    ///< Trying again will not help, until a user steps in.
  bool is_name_taken = false; ///< Another name may help.
  bool is_evicted = false;    ///< Nothing will help.
};

/// What a busy connection within this machine moves to. The others are for tests and benchmarks.
enum class local_way : uint8_t { memory, stripes, none };

struct endpoint_settings {
  hello self;
  std::vector<remote_node> remotes;
  std::shared_ptr<const node_registry> registry;
  std::optional<config::address> own_address; ///< For nodes that are asked to dial this one.
  bool is_relay = false;
  bool splices = true; ///< If not, a relay only introduces nodes to each other.
  std::vector<file_descriptor> listeners;
  file_descriptor local_listener; ///< For an operator on this machine, if open.
  bool shares_listeners = false;  ///< They are duplicates, whose originals must go on listening.
  std::shared_ptr<const tls_context> tls;
  bool is_insecure = false; ///< Whether other users of this machine get in without TLS.
  local_way near = local_way::memory;
  liveness_timing timing;
  std::shared_ptr<run_identity> run; ///< Hears the claims of servers and peers, if given.

  // These are called on the I/O thread, and must not wait.
  admission_policy admit; ///< If empty, `admit_listed(remotes, registry)`.
  std::function<bool(member)> is_local;
  std::function<void(packet)> deliver;
  /// Also reports success for a node that has dialled us.
  std::function<void(const std::string& node, dial_status)> dial_outcome;
  std::function<void(const std::string& node, const hello&)> greeted =
      [](const std::string& /*node*/, const hello& /*theirs*/) {};
  /// Gets the hello of a node that this one has dialled, before that is judged.
  std::function<void(const hello&)> answered = [](const hello& /*theirs*/) {};
  /// A node of an open group has been away for so long that nothing is kept of it.
  std::function<void(const std::string& node)> forgotten = [](const std::string& /*node*/) {};
  /// Puts a token behind what has been delivered to an actor.
  backlog::token_sender send_token = [](member /*to*/, const std::shared_ptr<void>& /*token*/) {};
  /// For an operator's request.
  std::function<std::string(std::string_view)> answer;
  /// For the request of anyone else under TLS, with the name in any certificate that it has.
  std::function<std::string(std::string_view, const std::string& certified)> answer_newcomer;
};

/// A node's end of the wire: the link to the actors of other nodes. It dials until it gets through,
/// and again whenever a connection breaks. The actor system needs CAF's I/O module.
class endpoint : public link {
public:
  endpoint(caf::actor_system& system, endpoint_settings settings);
  endpoint(const endpoint&) = delete;
  endpoint& operator=(const endpoint&) = delete;
  ~endpoint() override { close(); }

  /// Begins to accept and to dial.
  void open();

  /// Gives farewells a second to leave, and waits until the connections are closed.
  void close();

  void carry(packet message) override;

private:
  caf::actor broker_;
  std::future<void> closed_;
};

} // namespace starling::wire
