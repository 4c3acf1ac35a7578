#pragma once

#include <optional>
#include <string>

#include <starling/config/text.hpp>

// Whom a certificate stands for, by its common name: a node, a group of workers, or the operator.

namespace starling::wire {

inline std::string identity_of_group(const std::string& group) {
  return group + "-*"; // No node can have that name.
}

/// A node of an open group, whose certificate a node of the run has signed.
struct sponsored_identity {
  std::string sponsor;
  std::string node;
  std::string admissions_id;

  /// The last common name of its certificate.
  std::string own_name() const { return node + "@" + admissions_id; }

  /// Reads what TLS gives for such a certificate: "hub/spot-3@00000000deadbeef".
  static std::optional<sponsored_identity> parse(std::string_view certified) {
    const size_t slash = certified.find('/');
    const size_t at = certified.rfind('@');
    if (at == certified.npos || slash >= at)
      return std::nullopt;
    return sponsored_identity{std::string(certified.substr(0, slash)),
                              std::string(certified.substr(slash + 1, at - slash - 1)),
                              std::string(certified.substr(at + 1))};
  }
};

/// Why a certificate for `certified` does not do for `node`, if so. `group` is empty unless the
/// node is one of several that run only workers.
inline std::optional<std::string> objection_to_identity(std::string_view certified,
                                                        std::string_view node,
                                                        const std::string& group = {}) {
  const auto name = config::lower_case(certified);
  if (name == config::lower_case(node) ||
      (!group.empty() && name == config::lower_case(identity_of_group(group))))
    return std::nullopt;
  if (certified.empty())
    return "it has shown no certificate with a name; make it one with `starling certs`";
  return "the certificate is that of \"" + config::printable(certified, 80) + "\", not of " +
         std::string(node) + "; give each its own";
}

} // namespace starling::wire
