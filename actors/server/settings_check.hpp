#pragma once

#include <starling/actors/protocol/messages.hpp>
#include <starling/actors/protocol/view.hpp>
#include <starling/actors/server/pipeline.hpp>

namespace starling {

/// Finds workers whose optimizers have different settings, where one optimizer stands for all.
class settings_check {
public:
  struct conflict {
    std::optional<member> newcomer; ///< If one of the two has joined later, it is to leave.
    std::string reason;
  };

  /// The references must outlive it.
  settings_check(const pipeline& training, const view& members)
      : training_(training), members_(members) {}

  void note_arrival(member worker);
  void forget(member worker);

  /// Takes a push for the open round.
  std::optional<conflict> examine(const push& message);

private:
  struct account {
    int64_t arrived_at = 0; ///< The run's step.
    std::optional<int64_t> first_digest;
    int64_t round = 0;                  ///< Of its last push…
    std::vector<group_settings> groups; ///< …and the settings in that.
  };

  const pipeline& training_;
  const view& members_;
  std::map<member, account> accounts_;
  std::optional<member> last_; ///< The last worker that agreed with the one before it.
};

} // namespace starling
