#pragma once

#include <map>
#include <set>

#include <starling/actors/protocol/fragment_exchange.hpp>
#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/actors/server/worker_roster.hpp>

namespace starling {

/// The primary's side of a `fragment_exchange`. The pipeline judges pushes that have no gradient in
/// them, and this sees to it that the aggregate is that of the ones it has accepted. There is one
/// kind for the mean, and one for robust rules.
class exchange_coordinator {
public:
  /// They must outlive it.
  struct references {
    pipeline& training;
    communicator& comm;
    const worker_roster& workers;
    fragment_exchange& own;
    observer& host;
  };

  /// A round's aggregate, as far as this server has to do with it.
  struct settlement {
    int64_t attempt = 0;
    std::vector<member> holders; ///< The workers that have it.
    bool is_here = false;
  };

  explicit exchange_coordinator(const references& to);
  virtual ~exchange_coordinator() = default;

  virtual void meet(const view_change& change) = 0;
  virtual void forget(member worker) { unreachable_.erase(worker); }
  /// Takes any message.
  virtual void hear(const packet& message) = 0;
  void start_over();

  /// Whether it keeps a push from being judged for now. `take_released` then gives it back.
  virtual bool holds_back(const push& /*message*/) { return false; }
  virtual std::optional<push> take_released() { return std::nullopt; }
  /// A push has been judged.
  void note(const push& message, outcome result);

  /// Takes the gradients of workers that can no longer send them out of the round, and returns
  /// their pushes.
  virtual std::vector<push> withdraw_lost() { return {}; }

  /// Call it after each change. The `expected` workers have a job in the open round, or will have.
  virtual void review(std::vector<member> expected, bool is_wanted_here) = 0;

  /// Whether the round's gradients have been chosen, so that no other can be among them.
  bool is_closed() const { return is_closed_ && plan_.round == training_.round(); }

  /// For a round that the pipeline is ready to end. Returns nothing until the aggregate is where it
  /// must be. Then `merged` has its values, if they are here, or is lost.
  virtual std::optional<settlement> settle(aggregate& merged) = 0;

  /// Of the open round, that have not been withdrawn.
  const std::map<member, push>& pushes() const { return pushes_; }

protected:
  static bool has(const std::vector<member>& sorted, member who) {
    return std::ranges::binary_search(sorted, who);
  }

  /// Catches up with the pipeline's round.
  void open_round();
  /// Forgets what is of the last.
  virtual void begin_round() = 0;
  /// That worker's push has just taken its seat in the open round.
  virtual void note_seated(member /*worker*/) {}

  std::vector<member> reachable_servers() const;
  void begin_attempt(std::span<const double> shares);
  void send_plan();
  void hear_own_reports();
  void give_up_on(member owner, member witness);
  settlement commit(std::vector<member> holders, aggregate& merged);

  pipeline& training_;
  communicator& comm_;
  const worker_roster& workers_;
  fragment_exchange& own_;
  observer& host_;
  std::set<member> unreachable_; ///< They own nothing until they join again.
  exchange_plan plan_;
  std::optional<role> sharers_; ///< As last announced: of the owners, if there are several.
  bool is_valid_ = false;       ///< The plan may yet succeed.
  bool is_closed_ = false;
  std::set<member> complete_;
  bool is_sound_ = true;
  int64_t round_ = 0;
  std::map<member, push> pushes_; ///< Of that round.
};

std::unique_ptr<exchange_coordinator> make_mean_coordinator(
    const exchange_coordinator::references& to);
std::unique_ptr<exchange_coordinator> make_robust_coordinator(
    const exchange_coordinator::references& to);

} // namespace starling
