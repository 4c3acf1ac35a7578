#pragma once

#include <map>
#include <set>

#include <starling/actors/protocol/fragment_exchange.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/actors/server/share_balancer.hpp>

namespace starling {

/// The primary's side of a `fragment_exchange`: it gives out plans until the aggregate of one is
/// that of the gradients which the pipeline has accepted, and is with all who need it.
///
/// Where a round waits for everyone, the first plan goes out before any push, so that the fragments
/// overlap with the backward pass. It fails only if a member is lost or a gradient is rejected.
class exchange_coordinator {
public:
  /// A round's aggregate, as far as this server has to do with it.
  struct settlement {
    int64_t attempt = 0;
    std::vector<member> holders; ///< The workers that have it.
    bool is_here = false;
  };

  /// `may_own` are the ranks of the workers that others can reach. The references must outlive it.
  exchange_coordinator(pipeline& training, communicator& comm, fragment_exchange& own,
                       observer& host, std::vector<int> may_own);

  void meet(const view_change& change);
  void hear(const exchange_report& report);
  void note(const push& message, outcome result);
  void start_over();

  /// Takes the gradients of workers that can no longer send them out of the round, and returns
  /// their pushes.
  std::vector<push> withdraw_lost();

  /// Call it after each change. The `expected` workers have a job in the open round, or will have.
  void review(std::vector<member> expected, bool is_wanted_here);

  /// Whether the round's gradients have been chosen, so that no other can be among them.
  bool is_closed() const { return is_closed_ && plan_.round == training_.round(); }

  /// For a round that the pipeline is ready to end. Returns nothing until the aggregate is where it
  /// must be. Then `merged` has its values, if they are here, or is lost.
  std::optional<settlement> settle(aggregate& merged);

  /// Of the open round, that have not been withdrawn.
  const std::map<member, push>& pushes() const { return pushes_; }

private:
  void open_round();
  std::vector<member> owners() const;
  std::vector<member> receivers_with(std::vector<member> workers) const;
  bool is_of_accepted_gradients() const;
  void propose(std::vector<member> senders, std::vector<member> receivers);
  void send_plan();
  void learn_bandwidths();
  void note_cut(const exchange_report& report);

  pipeline& training_;
  communicator& comm_;
  fragment_exchange& own_;
  observer& host_;
  std::vector<int> may_own_;
  std::set<member> unreachable_; ///< They own nothing until they join again.
  exchange_plan plan_;
  bool is_valid_ = false; ///< The plan may yet succeed.
  bool is_closed_ = false;
  bool is_wanted_here_ = false;
  std::set<member> complete_;
  std::map<member, std::vector<int64_t>> spans_; ///< As each of those has reported them.
  share_balancer balancer_;
  bool is_sound_ = true;
  int64_t round_ = 0; ///< The next four are of this one.
  std::vector<member> expected_;
  std::map<member, push> pushes_;
  std::set<member> restarted_;
  std::set<member> withdrawn_;
};

} // namespace starling
