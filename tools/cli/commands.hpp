#pragma once

#include <starling/runtime/hosting/options.hpp>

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

struct options : host_options {
  bool processes = false;
  std::vector<std::string> command; ///< The user's, for each node that trains.
};

int check_command(const options& given);
/// Also `simulate`.
int run_command(const options& given);
int node_command(const options& given);

} // namespace starling::cli
