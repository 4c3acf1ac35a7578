#pragma once

#include <starling/runtime/node/hosting/node.hpp>
#include <starling/runtime/node/progress/monitor.hpp>

namespace starling {

class admin_service;

/// What runs a session's actors: a real node in real time, or a simulation in virtual time. The
/// actors end with this object.
class engine {
public:
  virtual ~engine() = default;

  /// Fills in the monitor's clock, and its other settings that depend on the engine.
  virtual void configure(monitor::settings& watching) = 0;
  virtual const local_actors& start(std::shared_ptr<observer> host, checkpoint_source saved) = 0;
  /// Lets the actors run until the monitor has an item, or for a short while.
  virtual std::optional<progress_item> advance(monitor& reports) = 0;
  /// What a checkpoint counts as costing, which has really taken the `measured` time to save.
  virtual duration checkpoint_cost(const saved_state& state, duration measured) const = 0;
  virtual devices_by_node devices() const = 0;

  /// Null unless operators can reach this process.
  virtual admin_service* admin() const { return nullptr; }
  /// Why the other nodes refuse this one for good, if they do. Throws `name_taken`.
  virtual std::optional<std::string> refusal_by_others() const { return std::nullopt; }
  /// Why other nodes cannot be reached for now, or an empty text.
  virtual std::string dial_failures() const { return {}; }
  /// A simulation's hash of its messages.
  virtual std::optional<std::string> trace() const { return std::nullopt; }
};

} // namespace starling
