#include <starling/actors/replication/failover.hpp>

namespace starling {

std::unique_ptr<replication> make_replication(const config::replication_table& settings,
                                              server_core& core) {
  if (settings.kind == config::replication_kind::failover)
    return std::make_unique<failover>(core);
  return std::make_unique<replication>(core);
}

} // namespace starling
