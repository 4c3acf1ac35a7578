#pragma once

#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/server/data_cursor.hpp>

namespace starling {

/// Answers the loops' requests for examples from a `data_cursor`.
///
/// Each lease has an id, which changes when the server takes the lease back. A loop that sees
/// another id than its own drops what it holds. If a loop asks under another id than the server's,
/// the server takes the lease back. So the two never disagree for long on what the loop holds.
class data_dealer {
public:
  /// The communicator must outlive it.
  data_dealer(communicator& comm, int workers, bool takes_turns);

  /// While the run `is_waiting` for missing workers, their turns are kept for them.
  void take(const deal_request& request, bool is_waiting);

  bool is_used() const { return cursor_.examples() > 0; }
  int64_t lease_of(member worker) const;

  /// Whether a push is of examples that its worker may use.
  bool may_use(const push& message) const;
  void use(member worker, const tensor& positions);
  void give_back(const push& message);

  /// Takes back the leases of the workers that the step has gone without.
  void note_step();
  void note_restart(member worker);

  data_cursor::mark mark() const { return cursor_.save(); }
  void go_back_to(const data_cursor::mark& earlier);

  static void save(const data_cursor::mark& place, saved_state& out);
  /// Throws as `saved_state` does.
  static data_cursor::mark load(const saved_state& in);

private:
  void reclaim(member worker);

  communicator& comm_;
  data_cursor cursor_;
  int64_t last_id_;
  std::map<member, int64_t> ids_;
  std::map<member, deal> answers_; ///< The last to each, for a request that is repeated.
};

} // namespace starling
