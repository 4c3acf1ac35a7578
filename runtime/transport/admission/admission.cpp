#include <algorithm>

#include <fmt/format.h>

#include <starling/runtime/transport/admission/admission.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling::wire {

namespace {

admission decide_on_identity(const std::vector<remote_node>& callers, const node_registry* registry,
                             const hello& ours, const std::string& node,
                             const std::optional<std::string>& certified) {
  const auto caller = std::ranges::find(callers, node, &remote_node::name);
  if (caller != callers.end())
    return {certified ? objection_to_identity(*certified, node, caller->group) : std::nullopt};
  if (registry != nullptr && registry->open_node_named(node))
    return certified ? registry->vet(node, *certified) : admission{};
  return {fmt::format(
      "no node {} is expected to dial {}; check its --name, or restart all nodes with its file",
      node, ours.node)};
}

} // namespace

admission_policy admit_listed(std::vector<remote_node> nodes,
                              std::shared_ptr<const node_registry> registry) {
  std::erase_if(nodes, [](const remote_node& node) { return node.dial_at && !node.is_on_demand; });
  return [callers = std::move(nodes), registry = std::move(registry)](
             const hello& ours, const hello& theirs, const std::optional<std::string>& certified) {
    auto identity = decide_on_identity(callers, registry.get(), ours, theirs.node, certified);
    // A difference tells of our settings, so under TLS only a proven member learns it.
    if ((identity.objection || identity.is_postponed) && certified &&
        theirs.version == protocol_version)
      return identity;
    if (registry && registry->is_evicted(theirs.node))
      return admission{.objection = eviction_of(theirs.node), .is_evicted = true};
    const auto difference = first_difference(ours, theirs);
    return difference ? admission{difference} : identity;
  };
}

} // namespace starling::wire
