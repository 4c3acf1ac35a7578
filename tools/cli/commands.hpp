#pragma once

#include <optional>
#include <string>
#include <vector>

#include <starling/runtime/output/run_folder.hpp>
#include <starling/runtime/plan.hpp>

namespace starling::cli {

enum exit_code : uint8_t {
  exit_finished = 0,
  exit_failed = 1,
  exit_usage = 2,
  exit_interrupted = 130
};

constexpr exit_code code_of(run_status status) {
  if (status == run_status::finished)
    return exit_finished;
  return status == run_status::interrupted ? exit_interrupted : exit_failed;
}

struct options {
  std::string file;
  std::vector<std::string> assignments; ///< Of --set.
  std::optional<std::string> out;
  bool quiet = false;
  bool overwrite = false;
  bool resume = false;
  bool joins_live_run = false; ///< Another server is at work in the same folder.
  bool processes = false;
  bool simulated = false;
  std::optional<std::string> name;
  /// Set for a child of `run --processes`: the loopback port of each node that has a server. See
  /// supervisor.hpp.
  std::vector<uint16_t> supervised_ports;

  bool is_supervised() const { return !supervised_ports.empty(); }

  earlier_results policy() const {
    if (resume)
      return earlier_results::resume;
    return overwrite ? earlier_results::overwrite : earlier_results::keep;
  }
};

/// Warns if the cluster may not survive its faults.
plan load_plan(const options& given);

int check_command(const options& given);
/// Also `simulate`.
int run_command(const options& given);
int node_command(const options& given);

/// Why the node may not listen where its table says, if so.
std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec);

} // namespace starling::cli
