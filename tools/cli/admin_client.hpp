#pragma once

#include <nlohmann/json.hpp>

#include <starling/runtime/transport/tls/tls.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {

/// What a process with servers or peers has said to a request: see
/// runtime/node/admin/admin_service.hpp.
struct reply {
  const config::node* node = nullptr;
  nlohmann::json status; ///< Null if it has failed.
  std::string failure;
  bool is_local = false;  ///< Whether it was found by its folder, and not by its address.
  bool is_absent = false; ///< No process is there, as opposed to one that is frozen or cut off.

  bool has_come() const { return !status.is_null(); }
};

/// Who has failed, and why.
std::string to_string(const reply& failed);

/// Sends an operator's requests to a run. It reads no data and builds no model.
class admin_client {
public:
  /// Throws `config::error`.
  explicit admin_client(const options& given);

  const config::cluster& cluster() const { return cluster_; }

  /// Asks each process for its status: under its folder if it is on this machine, and else at its
  /// address. No address is tried if that could be another run's: when a process has said that the
  /// run is on ports of its own, or no process is in the folder that `--out` names.
  std::vector<reply> ask_all() const;

  /// Puts a request to the same processes again.
  std::vector<reply> ask(std::vector<reply> reached, const nlohmann::json& request) const;

  /// Puts a request for the gatekeeper to one of them, once. Throws `std::runtime_error`.
  nlohmann::json petition(const reply& route, const nlohmann::json& request) const;

  const config::document& file() const { return file_; }

  /// The error to show if all replies have failed.
  std::runtime_error silence_of(const std::vector<reply>& replies) const;

private:
  nlohmann::json exchange(const reply& route, const nlohmann::json& request) const;

  config::document file_;
  config::cluster cluster_;
  bool is_folder_named_;
  std::shared_ptr<const wire::tls_context> tls_;
};

} // namespace starling::cli
