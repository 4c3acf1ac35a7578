#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// Which node a process is, by its options or by what torchrun, mpirun or Slurm has told it.

namespace starling {

/// The node that `given` names, those of a group that have a certificate here, or else the one at
/// the launcher's rank. Throws `config::error`.
std::vector<config::node> nodes_to_try(const plan& run, const host_options& given);

/// Whether the file has the nodes meet on loopback, and so on one machine.
bool is_on_one_machine(const plan& run);

/// How many trainers a node shares this machine with, its own included.
int trainers_beside(const plan& run, const config::node& self);

} // namespace starling
