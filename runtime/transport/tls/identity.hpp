#pragma once

#include <optional>
#include <string>

#include <starling/config/text.hpp>

// Whom a certificate stands for, by its common name: a node, a group of workers, or the operator.

namespace starling::wire {

inline std::string identity_of_group(const std::string& group) {
  return group + "-*"; // No node can have that name.
}

/// Why a certificate for `certified` does not do for `node`, if so. `group` is empty unless the
/// node is one of several that run only workers.
inline std::optional<std::string> objection_to_identity(std::string_view certified,
                                                        std::string_view node,
                                                        const std::string& group = {}) {
  const auto name = config::lower_case(certified);
  if (name == config::lower_case(node) ||
      (!group.empty() && name == config::lower_case(identity_of_group(group))))
    return std::nullopt;
  return "the certificate is that of \"" + config::printable(certified, 80) + "\", not of " +
         std::string(node) + "; give each its own";
}

} // namespace starling::wire
