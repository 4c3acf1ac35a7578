#include <array>
#include <cstring>
#include <fstream>
#include <sstream>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>

#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/sockets/socket_owner.hpp>
#include <starling/runtime/transport/sockets/tcp_end.hpp>

namespace starling::wire {
namespace {

constexpr std::string_view how_to_share =
    "to share a run, add [network.tls] or, to trust everyone, `insecure = true` under [network]";

void throw_if_out_of_descriptors(bool is_open) {
  if (!is_open && (errno == EMFILE || errno == ENFILE))
    throw std::system_error(errno, std::generic_category(), "cannot ask whose a connection is");
}

/// The kernel's record of the socket at `theirs` that is connected to `ours`: see sock_diag(7).
std::optional<inet_diag_msg> ask_sock_diag(const tcp_end& theirs, const tcp_end& ours) {
  struct {
    nlmsghdr head;
    inet_diag_req_v2 body;
  } question{.head = {.nlmsg_len = sizeof(question),
                      .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                      .nlmsg_flags = NLM_F_REQUEST},
             .body = {.sdiag_family = static_cast<uint8_t>(theirs.is_v4() ? AF_INET : AF_INET6),
                      .sdiag_protocol = IPPROTO_TCP,
                      .id = {.idiag_sport = theirs.port,
                             .idiag_dport = ours.port,
                             .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  std::ranges::copy(theirs.words(theirs.is_v4()), std::begin(question.body.id.idiag_src));
  std::ranges::copy(ours.words(theirs.is_v4()), std::begin(question.body.id.idiag_dst));
  const file_descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  throw_if_out_of_descriptors(kernel.is_open());
  struct {
    nlmsghdr head;
    inet_diag_msg body;
  } answer{};
  if (send(kernel.get(), &question, sizeof(question), 0) < 0 ||
      recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) != sizeof(answer) ||
      answer.head.nlmsg_type != SOCK_DIAG_BY_FAMILY)
    return std::nullopt;
  return answer.body;
}

std::string as_listed(const tcp_end& end, bool as_v4) {
  return fmt::format("{:08X}:{:04X}", fmt::join(end.words(as_v4), ""), ntohs(end.port));
}

std::string name_of_user(std::optional<uid_t> user) {
  return user ? fmt::format("user {}", *user) : "a user whom the kernel does not name";
}

/// A port on loopback may lead out of this kernel's sight, as to a container or from WSL.
std::string why_unanswered(int socket) {
  const auto ours = end_of(socket, getsockname);
  const auto theirs = end_of(socket, getpeername);
  if (!ours || !theirs || ask_sock_diag(*theirs, *ours))
    return "it does not answer";
  return fmt::format("it does not answer, or the kernel does not say whose it is; {}",
                     how_to_share);
}

} // namespace

// A socket that no process holds has inode 0. Its user is then given as root, whoever made it.
std::optional<uid_t> owner_of_other_end(int socket) {
  int family = 0;
  socklen_t size = sizeof(family);
  if (getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family == AF_UNIX) {
    ucred other{};
    size = sizeof(other);
    const bool is_known = getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &other, &size) == 0;
    return is_known ? std::optional(other.uid) : std::nullopt;
  }
  const auto ours = end_of(socket, getsockname);
  const auto theirs = end_of(socket, getpeername);
  if (!ours || !theirs)
    return std::nullopt;
  const auto found = ask_sock_diag(*theirs, *ours);
  if (!found) // gVisor has no sock_diag, and Linux may be built without it.
    return listed_owner_of_other_end(socket);
  // For a connection that is gone, Linux answers with whoever listens on that port.
  const bool is_held = found->idiag_inode != 0 && found->idiag_state != TCP_LISTEN;
  return is_held ? std::optional(found->idiag_uid) : std::nullopt;
}

std::optional<uid_t> listed_owner_of_other_end(int socket) {
  const auto ours = end_of(socket, getsockname);
  const auto theirs = end_of(socket, getpeername);
  for (const bool as_v4 : {true, false}) {
    if (!ours || !theirs || (as_v4 && !theirs->is_v4()))
      continue;
    const auto ends = fmt::format(": {} {} ", as_listed(*theirs, as_v4), as_listed(*ours, as_v4));
    std::ifstream table(as_v4 ? "/proc/net/tcp" : "/proc/net/tcp6");
    throw_if_out_of_descriptors(table.is_open());
    // "N: LOCAL REMOTE STATE QUEUES TIMER RETRANSMITS UID PROBES INODE ..."
    for (std::string line; std::getline(table, line);) {
      const size_t match = line.find(ends);
      if (match == line.npos)
        continue;
      std::string other;
      uid_t user = 0;
      uint64_t inode = 0;
      std::istringstream(line.substr(match + ends.size())) >> other >> other >> other >> other >>
          user >> other >> inode;
      if (inode != 0)
        return user;
    }
  }
  return std::nullopt;
}

bool is_trusted(std::optional<uid_t> user) {
  return user == geteuid() || user == uid_t{0};
}

std::optional<std::string> objection_to_caller(int socket) {
  const auto user = owner_of_other_end(socket);
  if (is_trusted(user))
    return std::nullopt;
  return fmt::format("the run belongs to {}, and the caller to {}; {}", name_of_user(geteuid()),
                     name_of_user(user), how_to_share);
}

// The owner of the listening socket proves nothing: it may have changed since we got through.
void check_listener(int socket, duration limit) {
  const auto theirs = end_of(socket, getpeername);
  if (theirs && !theirs->is_loopback())
    return;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  pollfd news{.fd = socket, .events = POLLIN};
  auto user = owner_of_other_end(socket);
  for (int pause_ms = 1; !user && news.revents == 0; pause_ms = std::min(2 * pause_ms, 50)) {
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error(why_unanswered(socket));
    poll(&news, 1, pause_ms);
    user = owner_of_other_end(socket);
  }
  if (!user)
    throw std::runtime_error("it hung up");
  if (!is_trusted(user))
    throw refusal(fmt::format("that port belongs to {}, not to {}; choose another port or, {}",
                              name_of_user(user), name_of_user(geteuid()), how_to_share));
}

} // namespace starling::wire
