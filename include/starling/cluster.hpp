#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace starling {

// NOLINTBEGIN(readability-redundant-member-init): or -Wextra warns whoever leaves a member out.

/// A cluster file, and what the command line would say beside it.
struct cluster_source {
  std::filesystem::path file;
  /// TOML to use in place of the file's. Paths in it are relative to the folder of `file`.
  std::optional<std::string> text{};
  std::vector<std::string> settings{}; ///< Each as for --set, such as "run.steps=100".
  std::optional<std::filesystem::path> out{};
  /// By default, if the run in `out` is unfinished. `join` then throws `setup_error` if the program
  /// or its arguments have changed.
  std::optional<bool> resume{};
  bool overwrite = false;
  bool quiet = true; ///< Whether to print only warnings.
};

// NOLINTEND(readability-redundant-member-init)

/// The file, the model and the arguments do not go together.
class setup_error : public std::invalid_argument {
public:
  using std::invalid_argument::invalid_argument;
};

/// The run has ended, and not by finishing.
class run_error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

struct run_end {
  std::string status; ///< "finished", "failed" or "interrupted", as in summary.json.
  std::string reason; ///< For a failure: the cause, the place and the fix.
};

/// As in metrics.jsonl.
struct run_event {
  std::string actor; ///< Whom it is about, such as "worker-1".
  std::string kind;  ///< Such as "lost".
  std::string text;
  bool is_trouble = false;
};

} // namespace starling
