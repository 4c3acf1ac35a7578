#include <fstream>

#include <fcntl.h>
#include <sys/file.h>

#include <nlohmann/json.hpp>
#include <spdlog/spdlog.h>

#include <starling/runtime/checkpoints/checkpoint_store.hpp>
#include <starling/runtime/output/run_folder.hpp>

namespace starling {

namespace fs = std::filesystem;

namespace {

/// A run that lost its disk or its power may have stopped in the middle of a line.
void drop_torn_line(const fs::path& file) {
  std::ifstream in(file);
  uintmax_t whole_bytes = 0;
  for (std::string line; std::getline(in, line) && !in.eof();)
    whole_bytes += line.size() + 1;
  if (in.is_open())
    resize_file(file, whole_bytes);
}

} // namespace

run_folder::run_folder(fs::path root, const std::string& node)
    : root_(std::move(root)), own_(root_ / "nodes" / node) {
  std::error_code failure;
  create_directories(own_, failure);
  lock_ = file_descriptor(open((own_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock_.is_open() && flock(lock_.get(), LOCK_EX | LOCK_NB) == 0)
    return;
  if (errno == EWOULDBLOCK)
    throw name_taken(fmt::format(
        "another process is running node {} in {}; stop it, or choose another folder with --out",
        node, root_.string()));
  throw config::error(
      fmt::format("cannot write to {}: {}; choose another folder with --out", root_.string(),
                  failure ? failure.message() : std::generic_category().message(errno)));
}

bool run_folder::can_resume(earlier_results policy) const {
  return policy == earlier_results::resume && !checkpoints_in(checkpoints()).empty();
}

bool run_folder::has_foreign_settings() const {
  std::ifstream in(settings());
  std::string first_line;
  return std::getline(in, first_line) && !first_line.starts_with(settings_header);
}

void run_folder::check_free(earlier_results policy, const fs::path& cluster_file) const {
  if (has_foreign_settings() && !equivalent(settings(), cluster_file))
    throw config::error(
        fmt::format("{} is yours, and the run would replace it; choose another folder with --out",
                    settings().string()));
  if (policy == earlier_results::resume && !can_resume(policy))
    for (const auto& other : fs::directory_iterator(own_.parent_path()))
      if (!checkpoints_in(other.path() / checkpoints().filename()).empty())
        throw config::error(fmt::format(
            "the checkpoints are in {}, under the server's old node name; rename that folder to {}",
            other.path().string(), own_.filename().string()));
  const auto earlier = nlohmann::json::parse(std::ifstream(summary()), nullptr, false);
  if (earlier.contains("status") && earlier["status"] == "finished" &&
      policy != earlier_results::overwrite && !can_resume(policy))
    throw config::error(
        fmt::format("{} holds a finished run; choose another folder with --out, or add --overwrite",
                    root_.string()));
}

void run_folder::make_way(earlier_results policy) const {
  if (can_resume(policy)) {
    fs::remove(summary()); // The rest goes on growing, or is replaced at the end.
    drop_torn_line(metrics());
    drop_torn_line(pushes());
    return;
  }
  const bool is_worth_keeping =
      exists(model()) || exists(checkpoints()) || (exists(metrics()) && file_size(metrics()) > 0);
  const bool keeps = is_worth_keeping && policy != earlier_results::overwrite;
  auto shelf = root_ / "previous" / "1";
  for (int number = 2; keeps && !create_directories(shelf); ++number)
    shelf.replace_filename(std::to_string(number));
  for (const auto& file : {summary(), metrics(), pushes(), model(), checkpoints()}) {
    if (keeps && exists(file)) {
      const auto place = shelf / file.lexically_relative(root_);
      create_directories(place.parent_path());
      fs::rename(file, place);
    }
    remove_all(file);
  }
  if (keeps && exists(settings()))
    copy_file(settings(), shelf / settings().filename());
  if (keeps)
    spdlog::warn("moved the unfinished run in {0} to {1}; to go on with it, use --out {1} --resume",
                 root_.string(), shelf.string());
}

} // namespace starling
