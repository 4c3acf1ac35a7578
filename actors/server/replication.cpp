#include <starling/actors/server/failover.hpp>
#include <starling/actors/server/median_replication.hpp>

namespace starling {

std::unique_ptr<replication> make_replication(const config::replication_table& settings,
                                              server_core& core) {
  if (settings.kind == config::replication_kind::failover)
    return std::make_unique<failover>(core);
  if (settings.kind == config::replication_kind::byzantine)
    return std::make_unique<median_replication>(core, settings);
  return std::make_unique<replication>(core);
}

} // namespace starling
