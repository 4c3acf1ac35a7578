#pragma once

#include <stdexcept>
#include <string>

#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling::wire {

struct hang_up : std::runtime_error {
  hang_up() : std::runtime_error("it hung up") {}
};

/// For a request to be answered, and for the dial before it.
constexpr duration call_limit = std::chrono::seconds(5);

/// Sends one request, from an operator or a newcomer, and waits for the answer. Under TLS it is
/// sent only if the other end proves to be that `node`. Throws `refusal` if trying again will not
/// help, and else `std::runtime_error`.
std::string ask(file_descriptor socket, const tls_context* tls, const std::string& node,
                const std::string& request);

} // namespace starling::wire
