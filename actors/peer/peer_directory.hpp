#pragma once

#include <map>
#include <set>
#include <vector>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/communicator.hpp>

namespace starling::gossip {

/// Which peers a run has. In an open run, every peer stays in touch with those that the file lists,
/// and each of those tells all the others whom it hears. The peers need not agree.
class peer_directory {
public:
  /// The references must outlive it.
  peer_directory(const settings& given, communicator& comm);

  /// In rising order, with this peer.
  const std::vector<int>& ranks() const { return ranks_; }

  bool is_listed(int rank) const { return !keys_.open || rank < keys_.open->listed; }

  /// Those that this peer is to mix with. In an open run they are 1, 2, 4… places away.
  std::set<int> neighbours() const;

  void hear(const peer_list& list);
  void meet(member other);

  /// Sends any news, and returns whether the ranks have changed.
  bool review();

private:
  const settings& keys_;
  communicator& comm_;
  std::vector<int> ranks_;
  std::map<int, std::vector<int>> lists_; ///< The last from each listed peer.
  std::vector<int> told_;                 ///< This peer's own last list.
};

} // namespace starling::gossip
