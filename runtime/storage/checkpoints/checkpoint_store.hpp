#pragma once

#include <filesystem>
#include <mutex>

#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/storage/folder/node_store.hpp>

namespace starling {

/// What a run must have in common with the one whose checkpoint it resumes.
std::vector<fact> lasting_facts(const plan& run);

/// An actor's folder of checkpoints. Thread-safe.
class checkpoint_store {
public:
  static constexpr size_t kept_max = 3;

  checkpoint_store(std::filesystem::path folder, std::vector<fact> facts,
                   std::shared_ptr<node_store> node)
      : folder_(std::move(folder)), facts_(std::move(facts)), node_(std::move(node)) {}

  /// Older ones are removed only once this one is whole. Throws `std::runtime_error`.
  void save(saved_state state);

  /// The newest whole checkpoint, whose run the node is then part of. Damaged ones are reported and
  /// set aside. Throws `config::error` if it is from other settings, from another run than the
  /// node has settled on or past `last_step`, or if there are some but all are damaged.
  std::optional<saved_state> load(int64_t last_step);

  /// Saves it, and removes any of a later step: those are from a past that is being done again.
  void save_as_newest(saved_state state);

  /// The newest that is whole, of this run, and wanted.
  std::optional<saved_state> find(const std::function<bool(const saved_state&)>& is_wanted);

  /// The same for a range of steps. It reads nothing if all checkpoints are older.
  std::optional<saved_state> find_between(int64_t first_step, int64_t last_step);

private:
  std::filesystem::path file_for(const saved_state& state) const;
  void check_settings(const std::filesystem::path& file, const std::vector<fact>& theirs) const;

  std::filesystem::path folder_;
  std::vector<fact> facts_;
  std::shared_ptr<node_store> node_;
  std::mutex mutex_;
};

/// The checkpoints in a folder, newest first.
std::vector<std::filesystem::path> checkpoints_in(const std::filesystem::path& folder);

} // namespace starling
