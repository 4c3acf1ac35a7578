#include <linux/tcp.h>

#include <starling/runtime/transport/bypass/path.hpp>
#include <starling/runtime/transport/sockets/tcp_end.hpp>

namespace starling::wire {

path path::of(int socket) {
  const auto own = end_of(socket, getsockname).value_or(tcp_end{});
  const auto other = end_of(socket, getpeername).value_or(tcp_end{});
  tcp_info known{};
  socklen_t size = sizeof(known);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &known, &size);
  return {.is_local = other.is_loopback() || IN6_ARE_ADDR_EQUAL(&own.address, &other.address),
          .own_port = own.port,
          .other_port = other.port,
          .round_trip = std::chrono::microseconds(known.tcpi_min_rtt),
          .bytes_per_second = known.tcpi_delivery_rate};
}

} // namespace starling::wire
