#pragma once

#include <deque>
#include <set>

#include <starling/actors/faults/throttle.hpp>
#include <starling/actors/protocol/link.hpp>
#include <starling/actors/shell/virtual_system.hpp>
#include <starling/config/cluster.hpp>

namespace starling {

/// The links between simulated nodes. Each node has one uplink and one downlink, which all its
/// messages share, so a server can be the bottleneck. Within a node, a message takes no time.
/// Between two peers that have no address, it crosses the links of the first peer that has one.
class simulated_network : public link {
public:
  /// Messages from and to those who are `rushing` take no time.
  simulated_network(virtual_system& clock, const config::cluster& cluster, std::set<member> rushing,
                    std::function<void(packet)> deliver);

  void carry(packet message) override;

  /// Gives a newcomer the links of the machine that it replaces.
  void replace(member gone, member newcomer);

  /// The most messages that ever waited for one link.
  size_t longest_queue() const { return longest_queue_; }

private:
  struct adapter {
    adapter(simulated_network& network, const config::node& spec, duration tick);

    duration latency;
    bool has_address;
    throttle up;
    throttle down;
  };

  void enqueue(throttle& line, message_queue::item next);
  void begin_sending(const adapter* from, message_queue::item next, duration takes);
  void begin_receiving(adapter* at, message_queue::item next, duration takes);
  adapter* home_of(member who) const;
  void deliver_after(duration pause, packet message);
  timer clock_as_timer();

  virtual_system& clock_;
  std::function<void(packet)> deliver_;
  std::set<member> rushing_;
  bool serializes_;
  std::deque<adapter> adapters_;
  std::map<member, adapter*> homes_;
  adapter* relay_ = nullptr;
  size_t longest_queue_ = 0;
};

} // namespace starling
