#pragma once

#include <starling/actors/server/server.hpp>

namespace starling {

/// What a server's behaviours share: its state, and its ways to the outside.
class server_core {
public:
  /// Throws `std::runtime_error` if it cannot resume from the state that it is given.
  explicit server_core(server_setup setup);

  outlet out;
  std::shared_ptr<observer> host;
  liveness_timing timing;
  roster workers;
  roster servers;
  pipeline training;
  std::optional<application_run> application;
  decltype(server_setup::newer_checkpoint) newer_checkpoint;
  std::set<int> scorers; ///< The workers whose applications can evaluate a model.
  int64_t age = 0;       ///< In ticks.
  int64_t checkpoint_step = 0;

  int rank() const { return out.self().rank; }
  uint64_t bytes_down() const { return bytes_down_offset_ + out.bytes_sent(); }

  /// Whether whoever else was running when this server started has had time to be heard.
  bool has_listened() const {
    return timing.outlasts(age, std::min(timing.timeout, timing.join_timeout));
  }

  /// The lowest of `scorers` that is live.
  std::optional<int> first_scorer() const;

  void tell_live(const roster& whom, const packet& message);
  void announce(member subject, event_kind kind, std::string text, bool is_trouble = false) const;

  status_report status(std::string_view own_state, bool is_backup) const;

  saved_state save() const;
  void restore(const saved_state& in);
  void checkpoint();

private:
  uint64_t bytes_down_offset_ = 0;
};

} // namespace starling
