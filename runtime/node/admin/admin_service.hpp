#pragma once

#include <variant>

#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/node/admin/status_board.hpp>
#include <starling/runtime/node/plan/plan.hpp>

namespace starling {

struct stop_order {};

using operator_order = std::variant<set_learning_rate, set_gossip, checkpoint_now, stop_order>;

/// Where a process with servers or peers takes an operator's requests. Any thread may use it.
///
/// A request is a JSON object: empty for the status, or with one of `lr`, `gossip`, `checkpoint`
/// and `stop`. The answer is the status, or has only an `error`.
class admin_service {
public:
  /// A process `is_on_own_ports` if it does not use the file's addresses.
  admin_service(const plan& run, const std::vector<config::node>& hosted, bool is_on_own_ports);

  std::string answer(std::string_view request);
  /// Those that have been accepted since the last call.
  std::vector<operator_order> take_orders();

  status_board board;

private:
  /// Throws `std::runtime_error` for one that cannot be followed.
  operator_order order_in(const nlohmann::json& request) const;

  model_parts parts_;
  bool is_rate_a_share_; ///< Of the change after local steps, which the file has left at 1.
  bool is_gossip_;
  bool is_on_own_ports_;
  std::vector<std::string> owner_nodes_;
  std::string outline_; ///< By which an operator can tell that this is another run.
  std::mutex mutex_;
  std::vector<operator_order> orders_;
};

/// For the log: "to stop".
std::string to_string(const operator_order& order);

} // namespace starling
