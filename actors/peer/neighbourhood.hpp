#pragma once

#include <functional>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/peer/peer_directory.hpp>
#include <starling/actors/protocol/communicator.hpp>

namespace starling::gossip {

/// What a peer knows of another, beyond the view.
struct neighbour {
  bool is_in_graph = false;
  bool was_live = false; ///< At any time.
  beacon said; ///< Its newest beacon to this incarnation of the peer. Serial number 0 is none.
  beacon told; ///< The peer's last beacon to it.
  bool is_owed_beacon = true;
  bool is_late = false;     ///< This peer was training already when the two met.
  bool has_retired = false; ///< It counts as having left, but still takes part in the result.
  bool lags = false;        ///< It is live, but seldom in time, so bridges go round it.
  bool has_lagged = false;
  int64_t anchor = 0;
  std::deque<peer_values> inbox; ///< What it has sent and this peer has yet to use.

  peer_values take_first() {
    auto first = std::move(inbox.front());
    inbox.pop_front();
    return first;
  }
};

/// The peers in one peer's view: its neighbours in the graph and, once any peer is lost or lags,
/// the next live rank after it. Those bridges make a ring of all who are left, so no loss can split
/// them. The peers need not agree on any of this.
class neighbourhood {
public:
  /// What a peer says of itself.
  struct standing {
    beacon::stage phase = beacon::stage::waiting;
    int64_t step = 0;
    double age = 0;
    int64_t model_request = 0;
    bool lacks_first_values = false;
  };

  /// The references must outlive it.
  neighbourhood(const settings& given, communicator& comm);

  /// Adds a peer to the view, unless it is there.
  void watch(int rank);

  /// Whether to watch a peer that sends beacons. An open run has no bridges.
  bool has_use_for(int rank) const;

  /// Takes a peer out of the view.
  void unwatch(int rank);

  peer_directory& directory() { return directory_; }

  /// All peers of the run, in rising order.
  const std::vector<int>& ranks() const { return directory_.ranks(); }

  /// Makes the graph fit the directory. Returns the peers that are no longer in that.
  std::vector<int> follow_directory();
  void note(const view_change& change);

  /// Returns whether its sender has just retired.
  bool hear(const beacon& news);
  void hear(peer_values arrival);
  /// Returns whether its sender is in the view, and has just left it.
  bool hear(const leave& farewell);
  void note_lag(int rank, bool lags);
  void tick();

  /// Sends the beacons that are due, and has the transfers that were used acknowledged.
  void speak(standing own);
  void post(int rank, peer_values next) { comm_.send(member::peer(rank), std::move(next)); }
  /// How many of the values that were posted to it a neighbour has yet to use.
  int64_t unused_by(int rank) const;

  presence state(int rank) const { return comm_.members().state(member::peer(rank)); }
  /// Whether it is live, and has sent this incarnation a beacon.
  bool is_met(int rank) const;
  bool is_done(int rank) const;

  /// Whether the two are to mix: it is live, has a model, and is joined by the graph or a bridge.
  bool is_partner(int rank) const;
  std::vector<int> partners() const;
  /// The partners that a bridge joins.
  std::vector<int> bridges() const;
  /// Whether it is live and in the graph or bridged, and so has a say.
  bool is_adjacent(int rank) const;
  bool is_bridge_to(int rank) const { return rank == bridge_; }

  /// Whether enough peers are there to start. Some may be absent only once this peer
  /// `has_listened`, or a peer that restarts would not wait to hear of the run. So many `founders`
  /// of open groups are on their way.
  bool is_ready(bool has_listened, int founders) const;
  int degree() const { return degree_; }
  /// Of this peer and its neighbours in the graph, the share that train together.
  double attendance() const;
  /// The names of the neighbours that are not there, as a phrase, or else of those that wait.
  std::string missing() const;

  /// The highest number that more neighbours claim than may lie, or 0.
  int64_t vouched(const std::function<int64_t(const beacon&)>& claim) const;
  /// Tells all neighbours that any who are behind this step are to skip to it.
  void anchor_all(int64_t step);

  std::map<int, neighbour>& all() { return watched_; }
  const std::map<int, neighbour>& all() const { return watched_; }
  neighbour& operator[](int rank) { return watched_.at(rank); }

  bool is_gone(int rank) const { return state(rank) > presence::live; }
  /// Gone, and not merely retired.
  bool has_vanished(int rank) const { return is_gone(rank) && !watched_.at(rank).has_retired; }

private:
  void draw_graph();
  void mend();
  bool is_bridged(int rank) const;
  int64_t readiness() const;

  const settings& settings_;
  communicator& comm_;
  peer_directory directory_{settings_, comm_};
  std::map<int, neighbour> watched_;
  int degree_ = 0;
  standing own_;
  int64_t beacons_ = 0;
  bool is_mending_ = false;
  std::optional<int> bridge_;
};

} // namespace starling::gossip
