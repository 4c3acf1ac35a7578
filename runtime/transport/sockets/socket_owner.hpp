#pragma once

#include <optional>
#include <string>

#include <sys/types.h>

#include <starling/config/nodes.hpp>

// Without TLS, a run lets in only its own user and root. The kernel knows whose each socket on this
// machine is, so no secret is needed, and an `ssh -L` tunnel counts as the user who opened it.

namespace starling::wire {

/// Whose process holds the other end of a connection, by TCP or a Unix socket. Nothing if that end
/// is elsewhere, closed, or not accepted yet. Throws `std::system_error` for lack of a descriptor.
std::optional<uid_t> owner_of_other_end(int socket);

/// The same for TCP, from /proc/net/tcp alone. That is slow, but sandboxed kernels have it too.
std::optional<uid_t> listed_owner_of_other_end(int socket);

/// Whether it is this process's user, or root.
bool is_trusted(std::optional<uid_t> user);

/// Why the caller on a socket that was accepted may not come in, if so. The text is for both ends.
std::optional<std::string> objection_to_caller(int socket);

/// For a socket that was dialled. If the other end is on loopback, it waits up to `limit` to be
/// accepted. Throws `refusal` if another user has accepted it, and else `std::runtime_error`.
void check_listener(int socket, duration limit);

} // namespace starling::wire
