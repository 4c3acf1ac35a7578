#pragma once

#include <filesystem>
#include <mutex>

#include <starling/runtime/plan.hpp>

namespace starling {

/// A node's folder of checkpoints. Thread-safe.
class checkpoint_store {
public:
  static constexpr size_t kept_max = 3;

  checkpoint_store(std::filesystem::path folder, const plan& run);

  /// Older ones are removed only once this one is whole. Throws `std::runtime_error`.
  void save(saved_state state);

  /// The newest whole checkpoint. Damaged ones are reported and set aside. Throws `config::error`
  /// if it is from other settings, or if there are checkpoints but all are damaged.
  std::optional<saved_state> load();

private:
  void check_settings(const std::filesystem::path& file,
                      const std::vector<wire::fact>& theirs) const;

  std::filesystem::path folder_;
  std::vector<wire::fact> facts_;
  int64_t steps_;
  std::mutex mutex_;
};

/// The checkpoints in a folder, newest first.
std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& folder);

} // namespace starling
