#include <fstream>

#include <fcntl.h>
#include <sys/file.h>

#include <nlohmann/json.hpp>
#include <spdlog/spdlog.h>

#include <starling/runtime/output/run_folder.hpp>

namespace starling {

namespace fs = std::filesystem;

run_folder::run_folder(fs::path root, const config::node& owner, bool overwrite)
    : root_(std::move(root)), own_(root_ / "nodes" / owner.name) {
  try {
    create_directories(own_);
    lock(owner.name);
    if (owner.servers.count > 0)
      make_way(overwrite);
  } catch (const std::system_error& failure) {
    throw config::error(fmt::format("cannot write to {}: {}; choose another folder with --out",
                                    root_.string(), failure.code().message()));
  }
}

void run_folder::lock(const std::string& name) {
  lock_ = file_descriptor(open((own_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (lock_.is_open() && flock(lock_.get(), LOCK_EX | LOCK_NB) == 0)
    return;
  if (errno != EWOULDBLOCK)
    throw std::system_error(errno, std::generic_category());
  throw config::error(fmt::format(
      "another process is running node {} in {}; stop it, or choose another folder with --out",
      name, root_.string()));
}

void run_folder::make_way(bool overwrite) const {
  const auto earlier = nlohmann::json::parse(std::ifstream(summary()), nullptr, false);
  if (earlier.contains("status") && earlier["status"] == "finished" && !overwrite)
    throw config::error(
        fmt::format("{} holds a finished run; choose another folder with --out, or add --overwrite",
                    root_.string()));
  const bool keep = exists(model()) && !overwrite;
  const auto shelf = root_ / "previous";
  if (keep) {
    create_directories(shelf);
    spdlog::warn("moved the unfinished run in {} to {}", root_.string(), shelf.string());
  }
  for (const auto& file : {summary(), metrics(), model()}) {
    if (keep && exists(file))
      fs::rename(file, shelf / file.filename());
    fs::remove(file);
  }
  if (keep && exists(settings()))
    copy_file(settings(), shelf / settings().filename(), fs::copy_options::overwrite_existing);
}

} // namespace starling
