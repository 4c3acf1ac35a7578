#pragma once

#include <starling/actors/worker/primary_follower.hpp>

namespace starling {

/// Works for the primary, one gradient at a time.
class primary_session : public primary_follower {
public:
  using primary_follower::primary_follower;

  std::optional<job> next_job() override;
  bool is_computing() const override { return term_.computing.has_value(); }
  int64_t round() const override { return term_.known.next_seq; }
  void submit(push result) override;

private:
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

  void forget_term() override { term_ = {}; }
  bool unpack(model& message);
  void take(model message) override;
  void take(const verdict& message) override;
  void note_kept(const envelope& head, int64_t kept_seq);

  term term_;
};

} // namespace starling
