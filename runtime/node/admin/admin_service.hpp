#pragma once

#include <variant>

#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/node/admin/status_board.hpp>
#include <starling/runtime/node/hosting/local_actors.hpp>

namespace starling {

/// Answers `starling status` and `starling control`, for a process with servers or peers. Any
/// thread may use it.
///
/// A request is a JSON object: empty for the status, or with one of `lr`, `gossip`, `checkpoint`
/// and `stop`. The answer is the status, or has only an `error`. The gatekeeper answers `invite`
/// and `evict`.
class admin_service {
public:
  /// A process `is_on_own_ports` if it does not use the file's addresses.
  admin_service(const plan& run, const std::vector<config::node>& hosted, bool is_on_own_ports,
                std::shared_ptr<gatekeeper> gate);

  std::string answer(std::string_view request);

  /// Reports the orders that were accepted since the last call as events, and gives them to the
  /// actors. Returns whether there was an order to stop, which is left to the caller. Also copies
  /// the monitor's progress to the board.
  bool pass_on_orders(monitor& reports, const local_actors& actors);

  /// For a server that waits for its model, and so takes no other order.
  bool is_stop_ordered();

  status_board board;

private:
  struct stop_order {};
  using order = std::variant<set_learning_rate, set_gossip, checkpoint_now, stop_order>;

  /// Throws `std::runtime_error` for an order that cannot be followed.
  order order_in(const nlohmann::json& request) const;
  static std::string text_of(const order& given);

  std::shared_ptr<gatekeeper> gate_;
  bool lacks_model_;
  trained_tensors parts_;
  bool is_rate_a_share_; ///< The server's rate only scales the change after local steps.
  bool is_gossip_;
  bool is_on_own_ports_;
  std::vector<std::string> owner_nodes_;
  member first_owner_;  ///< The subject of the events about orders.
  std::string outline_; ///< Lets an operator notice that a different run has answered.
  std::mutex mutex_;
  std::vector<order> orders_;
};

} // namespace starling
