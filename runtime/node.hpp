#pragma once

#include <starling/runtime/directory.hpp>
#include <starling/runtime/plan.hpp>
#include <starling/runtime/trainer_thread.hpp>
#include <starling/runtime/wire/endpoint.hpp>

namespace starling {

/// Which part of a cluster a process runs, and how it meets the rest.
struct node_role {
  std::vector<config::node> hosted; ///< One node of the file, or all of them.
  std::vector<file_descriptor> listeners;
  std::optional<config::address> server_address;
};

/// The servers and workers of one process, with their trainers and their wire, inside any actor
/// system. It starts at once, and reports to `host`.
class node {
public:
  node(caf::actor_system& system, const plan& run, node_role part, std::shared_ptr<observer> host);
  node(const node&) = delete;
  node& operator=(const node&) = delete;
  ~node();

  /// Ends the run if the server is here. Otherwise this node's workers leave it.
  void halt(const ending& end) const;

  /// Tells the server, if it is here.
  void report_gone(const worker_gone& notice) const;

  /// Why the server's node cannot be reached, if that is so.
  std::string dial_failure() const;

private:
  struct dial_log;

  void connect(caf::actor_system& system, const plan& run, node_role& part);
  void spawn_actors(caf::actor_system& system, const plan& run, const config::node& spec,
                    const std::shared_ptr<link>& out, const std::shared_ptr<observer>& host);
  void shut_down();

  std::shared_ptr<directory> local_ = std::make_shared<directory>();
  std::shared_ptr<dial_log> dials_;
  std::shared_ptr<wire::endpoint> wire_;
  server_actor server_;
  std::vector<worker_actor> workers_;
  std::vector<std::shared_ptr<trainer_thread>> trainers_;
};

} // namespace starling
