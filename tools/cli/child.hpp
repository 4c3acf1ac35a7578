#pragma once

#include <optional>

#include <starling/config/nodes.hpp>
#include <starling/runtime/file_descriptor.hpp>

namespace starling::cli {

struct program {
  std::vector<std::string> arguments;
  std::vector<std::string> variables; ///< NAME=VALUE, over those of this process.
  bool is_users = false;
};

/// A node's process. It is killed, if need be, when this object goes.
class child {
public:
  /// Throws `config::error` if the user's program cannot be started.
  child(config::node spec, program what, int listener);
  child(const child&) = delete;
  child& operator=(const child&) = delete;
  ~child() { finish(); }

  const config::node& spec() const { return spec_; }
  bool is_users() const { return is_users_; }

  bool has_ended();
  /// Nothing while it runs, or if a signal killed it.
  std::optional<int> exit_code() const;
  std::string fate() const;

  void tell(const std::string& line) const;
  void interrupt() const;
  void finish();

private:
  config::node spec_;
  bool is_users_;
  pid_t pid_ = 0;
  file_descriptor input_;
  std::optional<int> status_;
};

} // namespace starling::cli
