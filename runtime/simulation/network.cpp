#include <starling/actors/protocol/liveness_timing.hpp>
#include <starling/actors/protocol/serialization.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/runtime/simulation/network.hpp>

namespace starling {
namespace {

packet through_bytes(const packet& message) {
  std::vector<char> bytes;
  encode(message, bytes);
  auto copy = decode(bytes);
  invariant(copy.has_value(), "an encoded message decodes");
  return std::move(copy).value();
}

} // namespace

simulated_network::adapter::adapter(simulated_network& network, const config::node& spec,
                                    duration tick)
    : latency(spec.machine.latency),
      has_address(spec.reach_at.has_value()),
      up(spec.machine.bytes_per_second, tick, network.clock_as_timer(),
         std::bind_front(&simulated_network::begin_sending, &network, this)),
      down(spec.machine.bytes_per_second, tick, network.clock_as_timer(),
           std::bind_front(&simulated_network::begin_receiving, &network, this)) {}

simulated_network::simulated_network(virtual_system& clock, const config::cluster& cluster,
                                     std::set<member> rushing, std::function<void(packet)> deliver)
    : clock_(clock),
      deliver_(std::move(deliver)),
      rushing_(std::move(rushing)),
      serializes_(cluster.simulation.serialize) {
  for (const auto& spec : cluster.nodes) {
    auto& home = adapters_.emplace_back(*this, spec, liveness_timing::of(cluster.network).tick);
    for (const auto who : members_of(spec))
      homes_[who] = &home;
    if (relay_ == nullptr && cluster.is_gossip() && home.has_address)
      relay_ = &home;
  }
}

void simulated_network::replace(member gone, member newcomer) {
  homes_[newcomer] = homes_.extract(gone).mapped();
}

simulated_network::adapter* simulated_network::home_of(member who) const {
  const auto found = homes_.find(who);
  return found == homes_.end() ? nullptr : found->second;
}

void simulated_network::carry(packet message) {
  if (serializes_)
    message = through_bytes(message);
  const auto& head = head_of(message);
  auto* from = home_of(head.from);
  if (from == nullptr)
    return;
  if (from == home_of(head.to) || rushing_.contains(head.from) || rushing_.contains(head.to))
    deliver_after({}, std::move(message));
  else
    enqueue(from->up, {std::move(message)});
}

void simulated_network::enqueue(throttle& line, message_queue::item next) {
  line.add(std::move(next));
  longest_queue_ = std::max(longest_queue_, line.waiting());
}

// The receiver starts on the first byte, not the last: a message takes as long as the slower of the
// two links needs, not the sum.
void simulated_network::begin_sending(const adapter* from, message_queue::item next,
                                      duration takes) {
  auto* to = home_of(head_of(next.message).to);
  if (to == nullptr)
    return;
  if (relay_ != nullptr && !from->has_address && !to->has_address)
    to = relay_;
  const auto latency = std::max(from->latency, to->latency);
  next.not_before = clock_.now() + takes + latency;
  clock_.after(latency, [this, to, next = std::move(next)]() mutable {
    enqueue(to->down, std::move(next));
  });
}

void simulated_network::begin_receiving(adapter* at, message_queue::item next, duration takes) {
  const auto pause = std::max(takes, next.not_before - clock_.now());
  if (at == relay_ && at != home_of(head_of(next.message).to))
    clock_.after(pause,
                 [this, message = std::move(next.message)] { enqueue(relay_->up, {message}); });
  else
    deliver_after(pause, std::move(next.message));
}

void simulated_network::deliver_after(duration pause, packet message) {
  clock_.after(pause,
               [this, message = std::move(message)]() mutable { deliver_(std::move(message)); });
}

timer simulated_network::clock_as_timer() {
  return std::bind_front(&virtual_system::after, &clock_);
}

} // namespace starling
