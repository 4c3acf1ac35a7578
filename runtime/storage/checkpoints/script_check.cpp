#include <fstream>

#include <fmt/format.h>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/storage/checkpoints/script_check.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>

namespace starling {
namespace {

// Keys of `script_digests`. Checkpoints store them, and python/starling/_script.py uses them too.
constexpr auto main_part = "the script";
constexpr auto arguments_part = "its command line";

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
  auto before = newest_checkpoint_in(checkpoint_folder(cluster, self.owners().first));
  if (!before)
    script.erase(arguments_part); // Another node's command line may name that node.
  for (int rank = 0; !before && rank < cluster.owners(); ++rank)
    before = newest_checkpoint_in(checkpoint_folder(cluster, rank));
  if (const auto change = before ? change_between(before->script, script) : std::nullopt)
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
