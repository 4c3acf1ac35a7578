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

/// A message crosses two links at once, and has arrived when it is through both.
struct simulated_network::journey {
  adapter* to = nullptr;
  duration latency{};
  bool is_sent = false;
  std::optional<packet> received;
};

simulated_network::adapter::adapter(simulated_network& network, const config::node& spec,
                                    duration tick)
    : name(members_of(spec).front()),
      latency(spec.machine.latency),
      has_address(spec.reach_at.has_value()),
      up(payload_share * spec.machine.bytes_per_second,
         {tick, std::bind_front(&virtual_system::now, &network.clock_),
          std::bind_front(&virtual_system::after, &network.clock_),
          std::bind_front(&simulated_network::begin_sending, &network, this),
          std::bind_front(&simulated_network::end_sending, &network)}),
      down(payload_share * spec.machine.bytes_per_second,
           {tick, std::bind_front(&virtual_system::now, &network.clock_),
            std::bind_front(&virtual_system::after, &network.clock_),
            [](throttle::item& /*next*/) {},
            std::bind_front(&simulated_network::end_receiving, &network, this)}) {}

simulated_network::simulated_network(virtual_system& clock, const plan& run,
                                     std::set<member> rushing, std::function<void(packet)> deliver)
    : clock_(clock),
      costs_(run),
      deliver_(std::move(deliver)),
      rushing_(std::move(rushing)),
      serializes_(run.cluster.simulation.serialize) {
  const auto& cluster = run.cluster;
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
  if (rushing_.contains(head.from) || rushing_.contains(head.to))
    deliver_after({}, std::move(message));
  else if (from == home_of(head.to))
    arrive(*from, std::move(message));
  else if (const auto* to = next_stop(*from, message))
    enqueue(from->up, *to, {std::move(message)});
}

simulated_network::adapter* simulated_network::next_stop(const adapter& from,
                                                         const packet& message) const {
  auto* to = home_of(head_of(message).to);
  return to != nullptr && relay_ != nullptr && !from.has_address && !to->has_address ? relay_ : to;
}

void simulated_network::enqueue(throttle& line, const adapter& far_end, throttle::item next) {
  line.add(far_end.name, std::move(next));
  longest_queue_ = std::max(longest_queue_, line.waiting());
}

void simulated_network::begin_sending(const adapter* from, throttle::item& next) {
  auto* to = next_stop(*from, next.message);
  if (to == nullptr)
    return;
  const auto latency = std::max(from->latency, to->latency);
  next.journey = std::make_shared<journey>(journey{.to = to, .latency = latency});
  clock_.after(latency, [this, from, to, next] { enqueue(to->down, *from, next); });
}

void simulated_network::end_sending(const throttle::item& sent) {
  if (const auto way = std::static_pointer_cast<journey>(sent.journey))
    clock_.after(way->latency, [this, way] {
      way->is_sent = true;
      if (way->received)
        arrive(*way->to, std::move(*way->received));
    });
}

void simulated_network::end_receiving(adapter* at, throttle::item next) {
  if (auto* way = static_cast<journey*>(next.journey.get()); way != nullptr && !way->is_sent)
    way->received = std::move(next.message);
  else
    arrive(*at, std::move(next.message));
}

void simulated_network::arrive(adapter& at, packet message) {
  const auto* to = home_of(head_of(message).to);
  if (&at == relay_ && to != nullptr && to != &at) {
    enqueue(at.up, *to, {std::move(message)});
    return;
  }
  at.busy_until = std::max(at.busy_until, clock_.now()) +
                  costs_.of(message, home_of(head_of(message).from) != &at);
  deliver_after(at.busy_until - clock_.now(), std::move(message));
}

void simulated_network::deliver_after(duration pause, packet message) {
  clock_.after(pause,
               [this, message = std::move(message)]() mutable { deliver_(std::move(message)); });
}

} // namespace starling
