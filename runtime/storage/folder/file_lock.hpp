#pragma once

#include <filesystem>

#include <starling/runtime/system/file_descriptor.hpp>

namespace starling {

/// An advisory lock that ends with this object or its process. Failures throw `config::error`.
class file_lock {
public:
  enum class access : uint8_t { shared, exclusive };

  /// Makes the file, and its folder, and does not lock it yet.
  explicit file_lock(std::filesystem::path path);

  /// A lock that is held already changes its kind, with no gap.
  bool try_take(access kind);

  /// Waits for up to five minutes.
  void take(access kind);

private:
  std::filesystem::path path_;
  file_descriptor file_;
};

} // namespace starling
