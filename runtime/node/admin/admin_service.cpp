#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/runtime/node/admin/admin_service.hpp>

namespace starling {
namespace {

constexpr size_t orders_waiting_max = 16;

} // namespace

admin_service::admin_service(const plan& run, const std::vector<config::node>& hosted,
                             bool is_on_own_ports, std::shared_ptr<gatekeeper> gate)
    : board(run.training.steps, run.cluster.network.timeout),
      gate_(std::move(gate)),
      lacks_model_(run.lacks_model()),
      parts_(run.training.parts),
      is_rate_a_share_(
          !run.cluster.optimizer.is_given &&
          (run.own_optimizer == optimizer_role::takes_steps || run.cluster.worker.local_steps > 1)),
      is_gossip_(run.gossip != nullptr),
      is_on_own_ports_(is_on_own_ports),
      outline_(outline_of(run.cluster.nodes)) {
  for (const auto& spec : hosted) {
    if (spec.owners().count == 0)
      continue;
    if (owner_nodes_.empty())
      first_owner_ = {.kind = is_gossip_ ? role::peer : role::server, .rank = spec.owners().first};
    owner_nodes_.push_back(spec.name);
  }
}

admin_service::order admin_service::order_in(const nlohmann::json& request) const {
  const auto& value = request.front();
  const auto& name = request.begin().key();
  if (name != "stop" && lacks_model_)
    throw std::runtime_error("it is still waiting for its workers' model");
  if (name == "lr" && value.is_number()) {
    if (const auto reason = objection_to_lr(value.get<double>(), parts_))
      throw std::runtime_error("it " + *reason);
    if (is_rate_a_share_)
      throw std::runtime_error(
          "its rate is that of the local steps, which no order reaches; stop the run, change "
          "[worker.optimizer] or your script, and resume");
    return set_learning_rate{value.get<double>()};
  }
  if (name == "gossip" && value.is_boolean()) {
    if (!is_gossip_)
      throw std::runtime_error("it has a server, and so no gossip to switch");
    return set_gossip{value.get<bool>()};
  }
  if (name == "checkpoint") {
    if (board.step() == 0)
      throw std::runtime_error("it has taken no step yet, and so has nothing to save");
    return checkpoint_now{};
  }
  if (name == "stop")
    return stop_order{};
  throw std::runtime_error("it does not know that order; use the same release of Starling");
}

std::string admin_service::answer(std::string_view request) {
  using nlohmann::json;
  try {
    const auto asked = json::parse(request, nullptr, false);
    if (!asked.is_object() || asked.size() > 1)
      throw std::runtime_error("it takes a JSON object with at most one order");
    if (asked.contains("invite"))
      return gate_->invite(asked["invite"]).dump();
    if (asked.contains("evict"))
      return gate_->evict(asked["evict"]).dump();
    // The status is from before the order, so that the operator can see the order take effect.
    auto status = board.status();
    status.update(
        {{"nodes", owner_nodes_}, {"own_ports", is_on_own_ports_}, {"outline", outline_}});
    if (!asked.empty()) {
      const std::scoped_lock lock(mutex_);
      if (orders_.size() == orders_waiting_max)
        throw std::runtime_error("it has yet to follow earlier orders; try again later");
      orders_.push_back(order_in(asked));
    }
    return status.dump();
  } catch (const std::runtime_error& objection) {
    return json{{"error", objection.what()}}.dump();
  } catch (const json::exception&) {
    return R"({"error": "it does not know that order; use the same release of Starling"})";
  }
}

bool admin_service::is_stop_ordered() {
  const std::scoped_lock lock(mutex_);
  return !orders_.empty();
}

bool admin_service::pass_on_orders(monitor& reports, const local_actors& actors) {
  board.note(reports.latest());
  for (const auto& next : gate_->review())
    actors.tell_owners(caf::make_message(next));
  std::vector<order> accepted;
  {
    const std::scoped_lock lock(mutex_);
    accepted.swap(orders_);
  }
  bool stops = false;
  for (const auto& next : accepted) {
    reports.happened(
        {.kind = event_kind::ordered, .subject = first_owner_, .text = "is told " + text_of(next)});
    std::visit(
        [&]<class Order>(const Order& typed) {
          if constexpr (std::is_same_v<Order, stop_order>)
            stops = true;
          else
            actors.tell_owners(caf::make_message(typed));
        },
        next);
    if (std::holds_alternative<set_learning_rate>(next)) // Or a restart would forget the rate.
      actors.tell_owners(caf::make_message(checkpoint_now{}));
  }
  return stops;
}

std::string admin_service::text_of(const order& given) {
  if (const auto* rate = std::get_if<set_learning_rate>(&given))
    return fmt::format("to set the learning rate to {}", rate->lr);
  if (const auto* mixing = std::get_if<set_gossip>(&given))
    return mixing->is_on ? "to switch gossip on" : "to switch gossip off";
  return std::holds_alternative<stop_order>(given) ? "to stop" : "to take a checkpoint";
}

} // namespace starling
