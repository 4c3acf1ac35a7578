#include <array>

#include <netinet/tcp.h>

#include <starling/runtime/transport/bypass/path.hpp>
#include <starling/runtime/transport/sockets/tcp_end.hpp>

namespace starling::wire {
namespace {

/// Linux's `tcp_info`. The C library's is too short, and the kernel's header clashes with it.
struct kernel_tcp_info {
  std::array<char, 148> before;
  uint32_t min_rtt;
  std::array<uint32_t, 2> data_segments;
  uint64_t delivery_rate;
};

} // namespace

path path::of(int socket) {
  const auto own = end_of(socket, getsockname).value_or(tcp_end{});
  const auto other = end_of(socket, getpeername).value_or(tcp_end{});
  kernel_tcp_info known{};
  socklen_t size = sizeof(known);
  getsockopt(socket, IPPROTO_TCP, TCP_INFO, &known, &size);
  return {.is_local = other.is_loopback() || IN6_ARE_ADDR_EQUAL(&own.address, &other.address),
          .own_port = own.port,
          .other_port = other.port,
          .round_trip = std::chrono::microseconds(known.min_rtt),
          .bytes_per_second = known.delivery_rate};
}

} // namespace starling::wire
