#pragma once

#include <starling/actors/faults/liar.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

/// The strongest position that a simulation can give its attackers, so that a defence is really put
/// to the test: they read every honest push as it reaches a server, and their own arrive just
/// before the one that would complete the quorum.
class adversary : public accomplice {
public:
  adversary(const plan& run, std::function<void(packet)> deliver);

  /// Those who are to be first in every quorum, and so compute and send in next to no time.
  const std::set<member>& rushing() const { return rushing_; }

  /// Call this just before a message is delivered.
  void overhear(const packet& message);

  void conspire(push own, std::shared_ptr<const fault> plan) override;

private:
  struct plot {
    push own;
    std::shared_ptr<const fault> plan;
  };

  /// What is known of the pushes to one server.
  struct ambush {
    std::map<int, push> honest; ///< The newest of each worker.
    std::map<int, plot> waiting;
    std::map<const fault*, std::pair<int64_t, tensor>> forged; ///< With its round.
  };

  std::vector<tensor> honest_rows(const ambush& scene, int64_t seq) const;
  void strike_if_informed(ambush& scene);
  void strike(ambush& scene, plot attempt);

  attack_surface known_;
  std::function<void(packet)> deliver_;
  std::set<member> attackers_;
  std::set<member> rushing_;
  bool needs_honest_ = false;
  bool runs_in_rounds_;
  int rows_awaited_ = 1;
  std::map<std::pair<member, int>, ambush> scenes_; ///< By server and fragment.
};

} // namespace starling
