#pragma once

#include <deque>

#include <starling/actors/worker/primary_follower.hpp>

namespace starling {

/// Works for the primary under streaming, with a job for each fragment at a time.
class stream_session : public primary_follower {
public:
  stream_session(const worker_setup& setup, communicator& comm);

  std::optional<job> next_job() override;
  bool is_computing() const override { return true; }
  /// The primary's open one.
  int64_t round() const override { return open_round_; }
  /// The push has its numbers. It is dropped unless this primary has asked for it.
  void submit(push result) override;

  bool has_asked_for(int64_t round) const {
    return round > 0 && std::ranges::count(lanes_, round, &lane::newest_seq) > 0;
  }

  /// For a job without values that the worker cannot make them for.
  void ask_again(uint8_t fragment);

private:
  struct lane {
    compression codecs;
    flat_sizes sizes;
    int64_t newest_seq = 0;
    model_copy held;
  };

  void forget_term() override;
  void take(model message) override;
  void take(const verdict& message) override { fail_for(message.result); }

  std::vector<lane> lanes_;
  std::deque<job> jobs_;
  int64_t open_round_ = 0;
};

} // namespace starling
