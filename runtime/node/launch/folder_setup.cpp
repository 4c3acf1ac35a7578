#include <starling/runtime/node/launch/folder_setup.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {

std::string digest_of_facts(const std::vector<fact>& facts) {
  sha256 digest;
  for (const auto& item : facts)
    if (item.topic != fact_topic::model)
      digest.add(fmt::format("{}={}\n", item.name, item.value));
  return short_digest(digest.digest());
}

std::shared_ptr<node_store> store_of(const plan& run, const config::node& self,
                                     const script_digests& script,
                                     std::vector<config::node> siblings) {
  const int liars = run.gossip ? run.gossip->liars : run.cluster.replication.byzantine;
  return std::make_shared<node_store>(run.cluster.run.out, self, liars, script,
                                      std::move(siblings));
}

std::unique_ptr<run_folder> claim_for_cluster(const plan& run) {
  const auto owners = run.owner_nodes();
  auto folder = std::make_unique<run_folder>(run.cluster, owners,
                                             run_signature{.file = absolute(run.file.file())},
                                             store_of(run, owners.front(), {}));
  folder->check_writable(run.cluster, run.cluster.nodes, run.file.file());
  copy_log_to(folder->log());
  return folder;
}

bool enter_folder(plan& run, const std::vector<config::node>& owners, run_folder& folder,
                  const host_options& given) {
  const bool is_live =
      folder.enter([&] { given.deployed->prepare_folder(run, owners, folder, given); });
  if (const auto id = recorded_run_id(folder.root()))
    folder.store()->identity()->propose(*id);
  return is_live;
}

void adopt_checkpointed_model(plan& run, const host_options& given) {
  if (is_resuming(given.earlier) && run.lacks_model())
    if (auto saved = checkpointed_model(run.cluster))
      run.adopt(std::move(*saved));
}

} // namespace starling
