#pragma once

#include <starling/runtime/node/hosting/local_actors.hpp>
#include <starling/runtime/node/hosting/trainer_thread.hpp>
#include <starling/runtime/node/loop/loop_mailbox.hpp>
#include <starling/runtime/transport/routes/endpoint.hpp>

namespace starling {

class gatekeeper;

/// An application's own training loop, in place of the built-in one.
struct application_loop {
  std::shared_ptr<loop_mailbox> mailbox;
  loop_traits traits;
};

/// Which part of a cluster a process runs, and how it meets the rest.
struct node_role {
  std::vector<config::node> hosted; ///< One node of the file, or all of them.
  std::vector<file_descriptor> listeners;
  std::map<std::string, config::address> addresses; ///< Of the nodes that listen, by name.
  std::shared_ptr<const wire::tls_context> tls;
  file_descriptor local_listener;
  std::function<std::string(std::string_view)> answer; ///< For an operator's request.
  std::optional<application_loop> loop;
  std::shared_ptr<run_identity> identity;
  std::shared_ptr<gatekeeper> gate; ///< If it has servers or peers.
  bool is_local_run = false;        ///< One command has started every node.
  bool is_resuming = false;
};

using devices_by_node = std::map<std::string, wire::device_note>;

/// Logs where the node computes, unless that is the CPU as a matter of course.
wire::device_note announce(const config::node& node, const placement& where);

/// The actors of one process, with their trainers and their wire, inside any actor
/// system. It starts at once, and reports to `host`.
class running_node {
public:
  running_node(caf::actor_system& system, const plan& run, node_role part,
               std::shared_ptr<observer> host, checkpoint_source checkpoints);
  running_node(const running_node&) = delete;
  running_node& operator=(const running_node&) = delete;
  ~running_node();

  const local_actors& actors() const { return *actors_; }
  /// How the attempts to reach the servers' nodes stand, taken together.
  wire::dial_status dialling() const;
  /// Of the nodes that are hosted here, and those that have connected.
  devices_by_node devices() const;

private:
  struct dial_log;

  void connect(caf::actor_system& system, const plan& run, node_role& part);
  void add_actors(const plan& run, const config::node& spec);
  void stop();

  std::shared_ptr<directory> local_ = std::make_shared<directory>();
  std::shared_ptr<dial_log> dials_;
  int liars_; ///< So many of the nodes that it dials may refuse it for no reason.
  bool has_server_;
  std::shared_ptr<wire::endpoint> wire_;
  std::unique_ptr<local_actors> actors_;
  std::vector<std::shared_ptr<trainer_thread>> trainers_;
  std::shared_ptr<loop_mailbox> loop_;
};

} // namespace starling
