#pragma once

#include <starling/actors/protocol/voter.hpp>
#include <starling/actors/worker/server_session.hpp>

namespace starling {

/// Works for one trusted server: the only one, or the primary of the highest epoch.
class primary_session : public server_session {
public:
  using server_session::server_session;

  void note(const view_change& change) override;
  void hear(packet& message) override;
  void tick() override;
  std::optional<job> next_job() override;
  bool is_computing() const override { return term_.computing.has_value(); }
  int64_t round() const override { return term_.known.next_seq; }
  void submit(push result) override;

private:
  /// The work for one incarnation of the primary, in one epoch.
  struct term {
    int64_t newest_seq = 0; ///< Of the models received.
    bool has_computed = false;
    std::optional<model> unused;        ///< The newest model, until the trainer is free for it.
    std::optional<push> computing;      ///< The numbers of the push that the trainer is computing.
    std::optional<int64_t> awaited_seq; ///< Of the push that has no verdict yet.
    model_copy held;
    receipt known;
    int64_t known_number = 0; ///< Of the transfer that `known` is from.
    int64_t version = 0;      ///< Of the last job.
  };

  member primary() const { return comm_.members().primary(); }
  void begin_term();
  heartbeat own_heartbeat() const;
  void hear_as_voter(const packet& message);
  bool unpack(model& message);
  void take(model message);
  void take(const verdict& message);
  void note_kept(const envelope& head, int64_t kept_seq);

  term term_;
  voter voter_{comm_.timing(), true};
  std::optional<replica_place> replica_;
  bool is_served_ =
      false; ///< The primary has been heard in its epoch, and has not been lost since.
  int64_t unserved_ticks_ = 0;
};

} // namespace starling
