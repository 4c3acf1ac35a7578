#pragma once

#include <deque>
#include <set>

#include <starling/actors/faults/throttle.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/virtual_system.hpp>
#include <starling/runtime/simulation/work_costs.hpp>

namespace starling {

/// The links between simulated nodes. Each node has one uplink and one downlink, which all its
/// connections share, so a server can be the bottleneck. It also has one core for what arrives.
/// Between two peers that have no address, a message crosses the links of the first that has one.
class simulated_network : public link {
public:
  /// What TCP, IP and Ethernet leave of a link's rate.
  static constexpr double payload_share = 1448.0 / 1514;

  /// Messages from and to those who are `rushing` take no time.
  simulated_network(virtual_system& clock, const plan& run, std::set<member> rushing,
                    std::function<void(packet)> deliver);

  void carry(packet message) override;

  /// Gives a newcomer the links of the machine that it replaces.
  void replace(member gone, member newcomer);

  const work_costs& costs() const { return costs_; }

  /// The most messages that ever waited for one link.
  size_t longest_queue() const { return longest_queue_; }

private:
  struct adapter {
    adapter(simulated_network& network, const config::node& spec, duration tick);

    member name; ///< For the other ends of its connections.
    duration latency;
    bool has_address;
    throttle up;
    throttle down;
    duration busy_until{};
  };

  struct journey;

  adapter* next_stop(const adapter& from, const packet& message) const;
  void enqueue(throttle& line, const adapter& far_end, throttle::item next);
  void begin_sending(const adapter* from, throttle::item& next);
  void end_sending(const throttle::item& sent);
  void end_receiving(adapter* at, throttle::item next);
  void arrive(adapter& at, packet message);
  adapter* home_of(member who) const;
  void deliver_after(duration pause, packet message);

  virtual_system& clock_;
  work_costs costs_;
  std::function<void(packet)> deliver_;
  std::set<member> rushing_;
  bool serializes_;
  std::deque<adapter> adapters_;
  std::map<member, adapter*> homes_;
  adapter* relay_ = nullptr;
  size_t longest_queue_ = 0;
};

} // namespace starling
