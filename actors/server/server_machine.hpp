#pragma once

#include <starling/actors/protocol/former_members.hpp>
#include <starling/actors/protocol/lifecycle.hpp>
#include <starling/actors/server/dispatcher.hpp>
#include <starling/actors/server/round_timer.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/server/server_report.hpp>
#include <starling/actors/server/state_exchange.hpp>

namespace starling {

/// Takes a server through the phases of a run. The dispatcher does the training.
class server : public lifecycle {
public:
  explicit server(server_setup setup);

private:
  // server.cpp
  std::unique_ptr<replication> make_replication(const server_setup& setup);
  std::unique_ptr<exchange_coordinator> make_coordinator();
  std::unique_ptr<dispatcher> make_dispatcher(const server_setup& setup);
  bool do_workers_keep_step() const;
  void on_message(packet& message) override;
  void from_worker(const auto& /*message*/) {}
  void from_worker(const heartbeat& message);
  void from_worker(const push& message);
  void pass_on(const push& message);
  void from_worker(const pull& message);
  void from_worker(const state_reply& message);
  void from_worker(const state_request& message);
  void from_worker(const loop_state_reply& message);
  void from_worker(const deal_request& message);
  void from_worker(const user_metrics& message);
  void on_repeat(const packet& transfer) override;
  void on_local(input& next) override;
  void on(lr_order order);
  void send_heartbeat(member to);
  void on_tick() override;
  void limit_waits();
  std::string awaited() const;
  std::string unanswered() const;
  bool has_enough_servers() const;
  bool is_under_way() const;
  void review() override;
  void review_succession();
  bool may_miss_replicas() const;
  void review_attendance();
  void review_training();

  // server_members.cpp
  bool admit(const packet& message) override;
  void announce(event news);
  void on_change(const view_change& change) override;
  void write_off(member who);
  void forget(member worker);
  void evict(member who);
  void on(const leave& message);
  void on(const worker_gone& notice);

  // server_ending.cpp
  stop final_word() const;
  bool has_said_farewell() const;
  void fail(std::string reason);
  void on_failure(const std::string& reason) override;
  void review_desertion();
  void end_early(ending end);
  void on(const halt& order);
  void review_halt();
  void obey(const halt& order);
  void stop_run(ending end);
  void resign(ending end);
  bool can_checkpoint() const;
  void report_result();

  int lying_servers_;
  bool is_application_;
  bool waits_for_workers_;
  pipeline training_;
  worker_roster workers_;
  registrar admitted_;
  former_members former_;
  data_dealer dealer_{comm_, training_.given().workers, do_workers_keep_step()};
  state_keeper states_{comm_, training_.aggregation().faulty() + 1};
  checkpointer checkpoints_{training_, dealer_, states_, comm_, *host_};
  std::unique_ptr<replication> replication_;
  fragment_exchange fragments_;
  std::unique_ptr<exchange_coordinator> coordinator_;
  std::unique_ptr<dispatcher> dispatcher_;
  server_state_exchange exchange_;
  metrics_relay metrics_{training_, *host_};
  round_timer round_{training_.rule().deadline()};
  std::optional<int64_t> leader_epoch_;
  std::map<member, int> events_in_tick_;
  std::set<member> failing_workers_;
  std::optional<halt> halt_order_; ///< While the server waits for a replica's state.
  int64_t idle_ticks_since_halt_ = 0;
  std::optional<ending> desertion_;         ///< Once too few workers are left ever to go on.
  std::optional<int64_t> last_loops_round_; ///< In which a loop last came to its end.
  bool has_started_ = false;
  bool is_sound_ = true; ///< False after a failure, which may have left an update half done.
  duration hurried_until_ = duration::max();
  ending end_;
};

} // namespace starling
