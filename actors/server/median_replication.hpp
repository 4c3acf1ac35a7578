#pragma once

#include <starling/actors/protocol/stop_votes.hpp>
#include <starling/actors/server/replication.hpp>

namespace starling {

/// Servers that may lie, after ByzSGD (El-Mhamdi et al., PODC 2020). All of them train, on
/// whichever gradients reach them first, and so drift apart. After a step each sends its model to
/// the others, and adopts the median of its own and the first q − 1 of theirs.
///
/// Those q − 1 outvote the liars by themselves, so a server that has fallen behind, or has lost its
/// state, takes their median and goes on from their round.
class median_replication : public replication {
public:
  median_replication(pipeline& training, communicator& comm,
                     const config::replication_table& settings);

  void meet(const view_change& change) override;
  void hear(const packet& message) override;
  void tick() override;
  void review() override;

  std::optional<update_record> advance(attendance present) override;

  bool is_busy() const override { return stage_ != stage::training; }
  bool is_ready() const override;
  bool is_settled() const override { return !is_busy(); }
  std::vector<member> awaited() const override;
  std::vector<std::optional<double>> drifts() const override { return drifts_; }

private:
  enum class stage : uint8_t { training, agreeing, merging };

  void take(const share& message);
  void send_model_unless_sent(member server);
  bool has(share::content what, member server) const;
  int64_t awaited_step() const;
  void send_own(share::content what, int64_t step, weights values);
  std::vector<share> replies(share::content what, int64_t step, int count) const;
  std::optional<weights> median(const std::vector<share>& shares) const;

  void enter(stage next);
  void agree();
  void step(const aggregate& result);
  void skip_to(int64_t step, weights model, int64_t examples);
  void begin_merging();
  void merge();
  void measure_drifts(const std::vector<share>& shares);
  void catch_up();

  config::replication_table settings_;
  int quorum_;
  stage stage_ = stage::training;
  std::map<share::content, quorum_collector<share>> theirs_;
  std::map<share::content, share> own_;  ///< The last that were sent.
  aggregate gathered_;                   ///< This server's own, while it is agreeing.
  std::optional<update_record> update_;  ///< To be reported once the models are merged.
  std::map<member, int64_t> sent_steps_; ///< Of the last model to each server.
  int64_t ticks_in_stage_ = 0;
  int64_t idle_ticks_in_stage_ = 0; ///< With no transfer making progress.
  stop_votes votes_;
  int64_t ticks_since_others_finished_ = 0;
  std::vector<std::optional<double>> drifts_;
};

} // namespace starling
