#pragma once

#include <map>

#include <starling/actors/protocol/link.hpp>

// How a whole model gets from one actor to another outside training. As everywhere, nothing large
// is resent on a timer: the asker repeats a small question, and the answers show what was lost.

namespace starling {

class state_source {
public:
  /// `content` has all but the serial number.
  void answer(outlet& out, const state_request& question, state_reply content);

private:
  std::map<member, int64_t> serials_;
};

class state_fetcher {
public:
  state_fetcher(bool is_final, flat_sizes sizes) : is_final_(is_final), sizes_(sizes) {}

  /// Does nothing once `holder` has answered with values.
  void ask(outlet& out, member holder);

  /// Returns a holder's values, the first time that they come. They are empty if they are not
  /// sound.
  std::optional<weights> take(const state_reply& answer);

  int answers() const { return answers_; }

private:
  struct loan {
    int64_t seen = 0;
    bool has_come = false;
  };

  bool is_final_;
  flat_sizes sizes_;
  std::map<member, loan> loans_; ///< Of those who have been asked.
  int answers_ = 0;
};

} // namespace starling
