#pragma once

#include <optional>
#include <string>
#include <vector>

#include <starling/config/member.hpp>
#include <starling/config/nodes.hpp>

namespace starling::wire {

/// Another node that this one exchanges messages with.
struct remote_node {
  std::string name;
  std::vector<member> members;            ///< The actors that it may speak for.
  std::optional<config::address> dial_at; ///< Without an address, it dials us.
  size_t tensor_bytes_max = 0;            ///< In one message from it.
  bool is_on_demand = false; ///< Either end dials, and only once it has something to send.
  bool yields = false;       ///< If both dial at once, its connection gives way to ours.
  std::string group;         ///< If a certificate for that group may stand in for its own.
  bool is_relay = false;     ///< A connection to it is kept, so that others can be introduced.
  std::string open_group;    ///< If it is one of an open group…
  std::optional<int> places; ///< …of which so many may be there at once.
};

} // namespace starling::wire
