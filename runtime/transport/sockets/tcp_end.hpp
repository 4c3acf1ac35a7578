#pragma once

#include <cstring>
#include <optional>
#include <span>

#include <netinet/in.h>
#include <sys/socket.h>

namespace starling::wire {

/// An address and a port, in network byte order. An IPv4 address is held as IPv6 maps it.
struct tcp_end {
  in6_addr address{};
  uint16_t port = 0;

  bool is_v4() const { return IN6_IS_ADDR_V4MAPPED(&address); }
  bool is_loopback() const {
    return is_v4() ? address.s6_addr[12] == IN_LOOPBACKNET : IN6_IS_ADDR_LOOPBACK(&address);
  }

  /// The 32-bit words of the address, as a socket of that family has them.
  std::span<const uint32_t> words(bool as_v4) const {
    return std::span(address.s6_addr32).last(as_v4 ? 1 : 4);
  }
};

/// `ask` is getsockname or getpeername.
inline std::optional<tcp_end> end_of(int socket, decltype(&getpeername) ask) {
  sockaddr_in6 v6{};
  socklen_t size = sizeof(v6);
  if (ask(socket, reinterpret_cast<sockaddr*>(&v6), &size) != 0)
    return std::nullopt;
  if (v6.sin6_family == AF_INET6)
    return tcp_end{.address = v6.sin6_addr, .port = v6.sin6_port};
  sockaddr_in v4{};
  std::memcpy(&v4, &v6, sizeof(v4));
  tcp_end end{.port = v4.sin_port};
  end.address.s6_addr32[2] = htonl(0xffff);
  end.address.s6_addr32[3] = v4.sin_addr.s_addr;
  return end;
}

} // namespace starling::wire
