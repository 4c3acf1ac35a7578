#pragma once

#include <starling/actors/protocol/parcels.hpp>
#include <starling/actors/server/server_core.hpp>

namespace starling {

/// A server's dealings with applications: it takes the first model from them, gives them the final
/// one, and passes on their notes.
class server_handover {
public:
  explicit server_handover(server_core& core);

  bool lacks_first_values() const { return lacks_first_values_ && core_.training.version() == 0; }

  /// Asks the lowest rank once enough workers are there or, where they may lie, all. Unless it
  /// `repeats`, only those who have not been asked.
  void ask_for_first_values(bool repeats);

  /// Returns why the run cannot start, if that is now certain.
  std::optional<std::string> take(const state_reply& answer);

  void lend_final_model(const state_request& question);

  void take(const user_metrics& message);
  void tick() { remarks_in_tick_.clear(); }

private:
  struct candidate {
    weights values;
    int votes = 0;
  };

  server_core& core_;
  bool lacks_first_values_;
  state_fetcher first_;
  std::set<int> asked_;
  std::vector<candidate> candidates_; ///< All differ.
  state_source final_;
  std::optional<int> final_scorer_;
  std::map<int, int> remarks_in_tick_;
};

} // namespace starling
