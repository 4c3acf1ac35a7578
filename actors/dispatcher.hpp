#pragma once

#include <starling/actors/server_core.hpp>

namespace starling {

/// A server's side of the training protocol: models go out, pushes go through the pipeline, and
/// each gets its verdict.
class dispatcher {
public:
  explicit dispatcher(server_core& core);

  /// Forgets what a worker, or every worker, has been sent.
  void start_over(int worker) { offers_.at(worker) = {}; }
  void start_over();

  /// Takes the pushes that were held, and puts every live worker to work.
  void begin();

  /// Sends a worker the model, if it has a gradient to compute and has not been asked for it yet.
  void hand_out(int worker);

  void take(const push& message);
  /// Keeps a push, one for each worker, until `begin`.
  void hold(const push& message) { held_.insert_or_assign(message.head.from.rank, message); }
  void answer(const pull& message);

  /// Makes whatever a worker that has gone was computing count as stale.
  void write_off(int worker);

  /// Makes an update, if one is due.
  void advance();

private:
  /// What a worker has been sent.
  struct offer {
    int64_t first_seq = std::numeric_limits<int64_t>::max(); ///< Since it last joined or asked.
    int64_t seq = 0;
    bool lacks_momentum = true; ///< Until a push shows that a model has reached it.
  };

  bool is_over() const { return core_.training.is_complete() || core_.training.divergence(); }
  void hand_out_to_all();
  void repeat_last_verdict(int worker);
  void send_verdict(int worker, int64_t seq, outcome result);

  server_core& core_;
  std::vector<offer> offers_;
  std::map<int, push> held_;
};

} // namespace starling
