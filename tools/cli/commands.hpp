#pragma once

#include <starling/runtime/node/hosting/options.hpp>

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
  bool resume = false;
  bool overwrite = false;
  bool simulated = false;
  bool processes = false;
  std::optional<std::string> supervisor_ports; ///< Given to a child of `starling run`.
  std::vector<std::string> command;            ///< The user's, for each node that trains.
};

struct check_options {
  std::optional<std::string> link;
  std::string step_time;
  std::optional<double> parameters;
};

int check_command(const options& given, const check_options& machines);
/// `starling run` and `starling simulate`.
int run_command(options given);
int node_command(options given);

int report_command(const std::vector<std::filesystem::path>& folders,
                   const std::optional<std::string>& out);

struct export_options {
  std::filesystem::path folder;
  std::optional<int64_t> step;
  std::filesystem::path to;
};

int export_command(const options& given, const export_options& wanted);

struct certs_options {
  std::vector<std::string> groups; ///< Of workers that are to share a certificate.
  int days = 730;
};

int certs_command(const options& given, const certs_options& wanted);

struct invite_options {
  std::string group;
  int uses = 1;
  std::string expires = "24h";
};

int invite_command(const options& given, const invite_options& wanted);

struct join_options {
  std::optional<std::string> address; ///< Where other peers can dial this one.
};

int join_command(options given, const join_options& wanted);

struct status_options {
  bool repeats = false;
  bool as_json = false;
};

int status_command(const options& given, status_options wanted);

/// Exactly one of these is given.
struct control_options {
  std::optional<double> lr;
  std::optional<std::string> gossip;
  bool checkpoint = false;
  bool stop = false;
  std::optional<std::string> evict;
};

int control_command(const options& given, const control_options& wanted);

} // namespace starling::cli
