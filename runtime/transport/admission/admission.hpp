#pragma once

#include <functional>
#include <memory>

#include <starling/runtime/transport/admission/hello.hpp>
#include <starling/runtime/transport/admission/remote_node.hpp>

namespace starling::wire {

/// What is to become of a node that has dialled this one. By default it is admitted.
struct admission {
  std::optional<std::string> objection; ///< It is refused, and told this reason.
  bool is_postponed = false;            ///< It is hung up on, and will dial again.
  bool is_greeted = false;              ///< Though postponed, it gets our hello.
  bool is_evicted = false;              ///< The objection is for good.
};

/// What a run knows of nodes beyond its file. It is called on the I/O thread, and must not wait.
class node_registry {
public:
  virtual ~node_registry() = default;

  // These two give only nodes of open groups.
  virtual std::optional<remote_node> open_node_named(std::string_view name) const = 0;
  virtual std::optional<remote_node> open_node_of(member who) const = 0;

  /// Decides whether a certificate stands for that node of an open group.
  virtual admission vet(const std::string& node, const std::string& certified) const = 0;

  virtual bool is_evicted(const std::string& node) const = 0;
};

/// What an evicted node is told.
inline std::string eviction_of(const std::string& node) {
  return "an operator has evicted node " + node + " from the run";
}

/// Decides on a caller by its hello and, under TLS, the name in its certificate. It may admit only
/// the endpoint's remote nodes, and those of its registry.
using admission_policy = std::function<admission(const hello& ours, const hello& theirs,
                                                 const std::optional<std::string>& certified)>;

/// Admits those of the nodes that are meant to dial, and those of open groups, with their own
/// certificate and our facts.
admission_policy admit_listed(std::vector<remote_node> nodes,
                              std::shared_ptr<const node_registry> registry = nullptr);

} // namespace starling::wire
