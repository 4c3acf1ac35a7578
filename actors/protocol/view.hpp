#pragma once

#include <string_view>
#include <vector>

#include <starling/actors/protocol/messages.hpp>
#include <starling/actors/protocol/status.hpp>
#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/kernels/saved_state.hpp>

namespace starling {

enum class presence : uint8_t { absent, live, lost, left, finished };

std::string_view name_of(presence state);

/// Which actors of one role are there, and whether they are enough.
class roster {
public:
  enum class news : uint8_t {
    none,
    joined,  ///< It was not live, or has restarted.
    ignored, ///< The sender has left or been replaced, and this message was delayed.
  };

  /// Fewer than `floor` are never enough.
  roster(int workers, std::optional<int64_t> min_workers, liveness_timing timing, int floor = 1);

  /// The servers as `self` sees them. If it is one of them, it counts as live.
  static roster of_servers(int servers, member self, liveness_timing timing);

  /// Whether `who` has a seat here, and is not the one who keeps the roster.
  bool expects(member who) const {
    return who.kind == kind_ && who.rank >= 0 && who.rank < size() && who.rank != own_rank_;
  }

  /// Takes note of any message from an actor that is expected. If its own count of bytes is not to
  /// be believed, `size` is that of this message.
  news hear(const envelope& head, std::optional<uint64_t> size = {});

  /// Counts a tick of silence for everyone. Returns those whom that makes lost.
  std::vector<int> tick();

  void set(int rank, presence state);

  /// The same, for an actor that has said goodbye: what else comes from it was delayed.
  void dismiss(int rank, presence state);

  /// Notes that a worker can never come back, so that nobody waits for it.
  void rule_out(int rank) { seats_.at(rank).ruled_out = true; }

  /// The same until it starts again, for one whose application has ended its loop.
  void note_quitting(int rank) { seats_.at(rank).has_quit = true; }

  /// Whether some have quit, and too few are left for the run ever to go on.
  bool is_deserted() const;

  int size() const { return static_cast<int>(seats_.size()); }
  presence state(int rank) const { return seats_.at(rank).state; }
  bool is_live(int rank) const { return state(rank) == presence::live; }
  int live() const { return live_; }
  std::vector<member> live_others() const;
  /// By rank, at the end of a run, when whoever has not said goodbye counts as lost.
  std::vector<presence> final_states() const;
  /// How many are live or may yet be.
  int possible() const;
  /// The names of those who are not live, as a phrase.
  std::string missing() const;

  /// How many must be live for the run to start or, once it has `started`, to go on. Whoever has
  /// left on purpose lowers the second.
  int needed(bool started) const;

  /// What all workers have sent, by their own count.
  uint64_t bytes_sent() const { return bytes_sent_; }

  actor_status status(int rank) const;

  /// Only that count: who is there has to be heard afresh.
  void save(saved_state& out) const;
  void restore(const saved_state& in);

private:
  struct seat {
    presence state = presence::absent;
    bool ruled_out = false;
    bool has_quit = false;
    bool is_dismissed = false;
    uint64_t incarnation = 0;
    uint64_t replaced_incarnation = 0;
    int64_t silent_ticks = 0;
    uint64_t bytes_sent = 0;
  };

  role kind_ = role::worker;
  std::optional<int> own_rank_;
  std::vector<seat> seats_;
  std::optional<int> min_workers_;
  int floor_;
  liveness_timing timing_;
  int live_ = 0;
  int left_ = 0;
  uint64_t bytes_sent_ = 0; ///< Past incarnations included.
};

} // namespace starling
