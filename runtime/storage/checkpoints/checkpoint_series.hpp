#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace starling {

/// The files step-N.EXTENSION of one folder: their names, and how many are kept. It never removes
/// or replaces a file that Starling has not written. Failures throw `std::runtime_error`.
class checkpoint_series {
public:
  using file_test = std::function<bool(const std::filesystem::path&)>;

  static constexpr size_t kept_max = 3;

  checkpoint_series(std::filesystem::path folder, std::string extension)
      : folder_(std::move(folder)), extension_(std::move(extension)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::vector<std::filesystem::path> newest_first() const;
  /// For a file that `newest_first` has listed.
  static int64_t step_of(const std::filesystem::path& file);

  /// Has `write` make the file of that step. Only then does it remove the outdated files, and all
  /// but the newest `kept_max` of the rest.
  void add(int64_t step, const std::function<void(const std::filesystem::path&)>& write,
           const file_test& is_outdated) const;

  void remove_if(const file_test& is_outdated) const;

private:
  std::filesystem::path folder_;
  std::string extension_;
};

} // namespace starling
