#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// Getting the run's folder ready, before any actor starts. Refusals throw `config::error`.

namespace starling {

/// 16 hexadecimal digits. Facts about the model are left out, since a server may not know them yet.
std::string digest_of_facts(const std::vector<fact>& facts);

std::shared_ptr<node_store> store_of(const plan& run, const config::node& self,
                                     const script_digests& script,
                                     std::vector<config::node> siblings = {});

/// Locks the folder for every node of the cluster, and starts the log in it.
std::unique_ptr<run_folder> claim_for_cluster(const plan& run);

/// Has the folder prepared for the results of the nodes in `owners`, unless another process of this
/// run is already writing there. Returns whether one is.
bool enter_folder(plan& run, const std::vector<config::node>& owners, run_folder& folder,
                  const host_options& given);

/// A server that resumes an external model learns its tensors from a checkpoint, if there is one.
void adopt_checkpointed_model(plan& run, const host_options& given);

} // namespace starling
