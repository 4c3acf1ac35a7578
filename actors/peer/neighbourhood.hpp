#pragma once

#include <functional>
#include <map>
#include <utility>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/protocol/transfer.hpp>
#include <starling/actors/protocol/view.hpp>

namespace starling::gossip {

/// What a peer knows of one other.
struct neighbour {
  bool is_in_graph = false;
  presence state = presence::absent;
  uint64_t incarnation = 0;
  uint64_t replaced_incarnation = 0;
  int64_t silent_ticks = 0;
  beacon said; ///< Its newest that speaks of this incarnation of ours. Number 0 is none.
  beacon told; ///< Our last to it.
  bool is_owed_beacon = true;
  bool is_late = false;
  bool has_retired = false; ///< It counts as having left, but still takes part in the result.
  bool lags = false;        ///< It is live, but seldom in time, so bridges go round it.
  bool has_lagged = false;
  int64_t anchor = 0;
  channel transfers;

  bool is_met() const { return state == presence::live && said.number > 0; }
  bool is_done() const { return is_met() && said.phase == beacon::stage::done; }
};

/// The peers that one peer watches: its neighbours in the graph and, once a peer anywhere is lost
/// or lags, the next live rank after it. Those bridges make a ring of all who are left, so no loss
/// can split them. Nobody has to agree on any of this.
class neighbourhood {
public:
  struct change {
    int rank = 0;
    presence now = presence::live;
    bool has_restarted = false;
  };

  /// What a peer says of itself.
  struct standing {
    beacon::stage phase = beacon::stage::waiting;
    int64_t step = 0;
    double age = 0;
    int64_t model_request = 0;
    bool lacks_first_values = false;
  };

  /// Both references must outlive it.
  neighbourhood(const settings& given, outlet& out, liveness_timing timing);

  /// Takes any message as a sign of life. Null if its sender is not watched, or has been replaced.
  neighbour* hear(const envelope& head);
  void hear(const beacon& news);
  void hear(const transfer_ack& news);
  /// Returns false for a repeat.
  bool hear(transfer arrival);
  void hear_farewell(const envelope& head, presence state);

  void note_lag(int rank, bool lags);

  void tick();
  void nudge();

  /// Those since the last call.
  std::vector<change> take_changes() { return std::exchange(changes_, {}); }

  /// Sends the beacons and acknowledgements that are due.
  void speak(standing own);

  void post(int rank, transfer next);

  /// Whether the two are to mix: it is live, has a model, and is joined by the graph or a bridge.
  bool is_partner(int rank) const;
  std::vector<int> partners() const;
  /// The partners that a bridge joins.
  std::vector<int> bridges() const;
  /// Whether it is live and in the graph or bridged, and so has a say.
  bool is_adjacent(int rank) const;
  bool is_bridge_to(int rank) const { return rank == bridge_; }

  /// Whether enough peers are there to start. Some may be absent only once it `has_listened`, or a
  /// peer that restarts would not wait to hear of the run.
  bool is_ready(bool has_listened) const;
  int degree() const { return degree_; }
  /// Of this peer and its neighbours in the graph, the share that train together.
  double attendance() const;
  /// The names of the neighbours that are not there, as a phrase, or else of those that wait.
  std::string missing() const;

  /// The highest number that more neighbours claim than may lie, or 0.
  int64_t vouched(const std::function<int64_t(const beacon&)>& claim) const;

  /// Tells all that any who are behind this step are to skip to it.
  void anchor_all(int64_t step);

  std::map<int, neighbour>& all() { return watched_; }
  const std::map<int, neighbour>& all() const { return watched_; }
  neighbour& operator[](int rank) { return watched_.at(rank); }
  bool is_gone(int rank) const;
  /// Gone, and not merely retired.
  bool has_vanished(int rank) const { return is_gone(rank) && !watched_.at(rank).has_retired; }

private:
  void drop(int rank, presence state);
  void mend();
  bool is_bridged(int rank) const;
  int64_t readiness() const;

  const settings& settings_;
  outlet& out_;
  liveness_timing timing_;
  std::map<int, neighbour> watched_;
  int degree_ = 0;
  std::vector<change> changes_;
  standing own_;
  int64_t beacons_ = 0;
  bool is_mending_ = false;
  std::optional<int> bridge_;
};

} // namespace starling::gossip
