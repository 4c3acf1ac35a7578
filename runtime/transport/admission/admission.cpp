#include <algorithm>

#include <fmt/format.h>

#include <starling/runtime/transport/admission/admission.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling::wire {

admission_policy admit_listed(std::vector<remote_node> nodes) {
  std::erase_if(nodes, [](const remote_node& node) { return node.dial_at && !node.is_on_demand; });
  return [callers = std::move(nodes)](const hello& ours, const hello& theirs,
                                      const std::optional<std::string>& certified) {
    const auto caller = std::ranges::find(callers, theirs.node, &remote_node::name);
    std::optional<std::string> about_identity;
    if (caller == callers.end())
      about_identity = fmt::format(
          "no node {} is expected to dial {}; check its --name, or restart all nodes with its file",
          theirs.node, ours.node);
    else if (certified)
      about_identity = objection_to_identity(*certified, theirs.node, caller->group);
    // A difference tells of our settings, so under TLS only a proven member learns it.
    if (about_identity && certified && theirs.version == protocol_version)
      return admission{about_identity};
    const auto difference = first_difference(ours, theirs);
    return admission{difference ? difference : about_identity};
  };
}

} // namespace starling::wire
