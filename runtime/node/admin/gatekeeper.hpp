#pragma once

#include <deque>
#include <mutex>

#include <nlohmann/json.hpp>

#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/storage/folder/admissions_file.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling {

/// A node's part in invitations and evictions. It takes the requests, passes them to the servers or
/// peers here as orders, saves what those decide, and only then acts on it. Thread-safe.
///
/// No request waits. An answer of `{"pending": true}` means that the caller is to ask again, and
/// `{"elsewhere": true}` that another node is the one that admits, if any is.
class gatekeeper {
public:
  struct settings {
    std::vector<config::node> hosted;
    std::filesystem::path file; ///< Of the admissions.
    std::shared_ptr<const wire::tls_context> tls;
    std::map<std::string, config::address> addresses; ///< Of the nodes that listen.
    bool is_resuming = false;
    bool is_local_run = false;
  };

  /// Throws `config::error`.
  gatekeeper(const plan& run, settings given);

  const std::shared_ptr<admission_desk>& desk() const { return desk_; }

  // These two throw `std::runtime_error` to refuse.
  nlohmann::json invite(const nlohmann::json& wish);
  nlohmann::json evict(const std::string& node);

  /// Takes `{"secret": …, "key": …}`. A node that shows a certificate of this run needs no secret.
  std::string answer_newcomer(std::string_view request, const std::string& certified);

  /// For the node's own thread: saves any news, and returns the orders for the servers or peers.
  std::vector<admission_order> review();

  bool is_evicted(const std::string& node) const;

  /// Whether this run has made the certificates that name this id. Nothing if it has made none.
  std::optional<bool> has_issued(const std::string& admissions_id) const;

private:
  nlohmann::json admit(const nlohmann::json& wish, const std::string& certified);
  nlohmann::json welcome(const std::string& node, const std::string& key) const;
  const admission_answer* answer_to(const std::string& id) const;
  nlohmann::json order(admission_order next);

  std::shared_ptr<const config::node_tables> nodes_;
  settings settings_;
  std::string shared_settings_;
  bool has_liars_;
  std::shared_ptr<admission_desk> desk_ = std::make_shared<admission_desk>();
  mutable std::recursive_mutex mutex_;
  stored_admissions saved_;
  bool is_admitting_ = false;
  std::deque<admission_answer> answers_; ///< The last few, for callers that ask again.
  std::deque<std::string> under_way_;    ///< The ids of the last few orders to join.
  std::map<std::string, admission_order> orders_;
};

/// In seconds since 1970.
int64_t wall_time();

/// What a server keeps of a token's secret, which is given in hexadecimal.
std::string digest_of_secret(const std::string& secret);

} // namespace starling
