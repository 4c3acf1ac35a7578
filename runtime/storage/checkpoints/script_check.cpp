#include <fstream>

#include <starling/config/text.hpp>
#include <starling/runtime/storage/checkpoints/checkpoint_file.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/storage/checkpoints/script_check.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/log.hpp>

namespace starling {
namespace {

// python/starling/_script.py has the same words.
constexpr auto main_part = "the script";
constexpr auto arguments_part = "its command line";

std::optional<script_digests> script_of_newest(const std::filesystem::path& folder) {
  for (const auto& file : checkpoints_in(folder)) {
    try {
      return read_checkpoint(file).script;
    } catch (const damaged_checkpoint& damage) {
      logger().debug("{}: {}", file.string(), damage.what()); // Resuming will warn of it.
    }
  }
  return std::nullopt;
}

/// A module that only one side has loaded is no change: whatever imports it would differ too.
std::optional<std::string> change_between(const script_digests& before, const script_digests& now) {
  if (!before.contains(main_part))
    return "its checkpoints do not say which script it was started by";
  std::vector<std::string> changed;
  for (const auto& [part, digest] : now)
    if (before.contains(part) && before.at(part) != digest)
      changed.push_back(part);
  if (changed.empty())
    return std::nullopt;
  return fmt::format("{} {} changed since its last checkpoint", config::listed(changed, "and"),
                     changed.size() == 1 ? "has" : "have");
}

} // namespace

void check_script_is_unchanged(const config::cluster& cluster, const config::node& self,
                               script_digests script) {
  auto before = script_of_newest(checkpoint_folder(cluster, self.owners().first));
  if (!before)
    script.erase(arguments_part); // Another node's may name that node.
  for (int rank = 0; !before && rank < cluster.owners(); ++rank)
    before = script_of_newest(checkpoint_folder(cluster, rank));
  if (const auto change = before ? change_between(*before, script) : std::nullopt)
    throw config::error(fmt::format(
        "{} holds an unfinished run, and {}; give --resume to go on with that run, or --overwrite "
        "to start afresh",
        cluster.run.out.string(), *change));
}

script_digests digests_of_this_program() {
  std::ifstream words("/proc/self/cmdline");
  std::string word;
  std::getline(words, word, '\0'); // The program's name, which can be spelled in many ways.
  sha256 arguments;
  while (std::getline(words, word, '\0'))
    if (!word.starts_with("--local-rank=") && !word.starts_with("--local_rank="))
      arguments.add({word.c_str(), word.size() + 1});
  return {{main_part, sha256_of_file("/proc/self/exe")}, {arguments_part, arguments.digest()}};
}

} // namespace starling
