#pragma once

#include <functional>

#include <starling/runtime/transport/admission/hello.hpp>
#include <starling/runtime/transport/admission/remote_node.hpp>

namespace starling::wire {

/// What is to become of a node that has dialled this one. By default it is admitted.
struct admission {
  std::optional<std::string> objection; ///< It is refused, and told this reason.
  bool is_postponed = false;            ///< It is hung up on, and will dial again.
};

/// Decides on a caller by its hello and, under TLS, the name in its certificate. It may admit only
/// the endpoint's remote nodes.
using admission_policy = std::function<admission(const hello& ours, const hello& theirs,
                                                 const std::optional<std::string>& certified)>;

/// Admits those of the nodes that are meant to dial, with their own certificate and our facts.
admission_policy admit_listed(std::vector<remote_node> nodes);

} // namespace starling::wire
