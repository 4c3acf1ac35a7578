#pragma once

#include <starling/runtime/storage/folder/atomic_file.hpp>

namespace starling {

/// Writes the numbers of metrics.jsonl once more, as an event file of TensorBoard's.
class tensorboard_log {
public:
  explicit tensorboard_log(const std::filesystem::path& file) : out_(file) {}

  /// Takes a line of metrics.jsonl. `suffix` follows each number's name. Throws
  /// `std::runtime_error`.
  void append(std::string_view line, std::string_view suffix = {});

private:
  line_log out_;
  bool has_version_ = false;
};

} // namespace starling
