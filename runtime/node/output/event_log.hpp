#pragma once

#include <starling/runtime/node/progress/monitor.hpp>

namespace starling {

class line_log;
class node_store;
struct plan;

/// Writes a process's events to its log and to metrics.jsonl.
class event_log {
public:
  /// Unless the process `announces_start`, it logs the start of training only for debugging.
  event_log(const plan& run, const std::vector<config::node>& hosted, node_store& store,
            line_log& metrics, bool announces_start);

  /// Throws `std::runtime_error`.
  void record(const timed_event& item);

  /// Warns if a fault that is planned for one of the hosted actors has not begun.
  void warn_of_missed_faults() const;

private:
  std::string title_of(member who) const;
  bool is_routine(const event& news) const;

  const config::node_tables& nodes_;
  node_store& store_;
  line_log& metrics_;
  bool announces_start_;
  bool has_owner_ = false; ///< Whether a server or a peer is in this process.
  bool has_started_ = false;
  std::map<std::pair<fault_kind, member>, int> faults_to_come_; ///< How many of each.
};

} // namespace starling
