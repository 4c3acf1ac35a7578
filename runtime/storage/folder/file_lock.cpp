#include <thread>

#include <fcntl.h>

#include <fmt/format.h>

#include <starling/config/error.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/file_lock.hpp>
#include <starling/runtime/system/fork_guard.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {

file_lock::file_lock(std::filesystem::path path) : path_(std::move(path)) {
  require_writable(path_);
  std::error_code failure;
  create_directories(path_.parent_path(), failure);
  file_ = file_descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file_.is_open()) {
    const int cause = failure ? failure.value() : errno;
    throw_if_out_of_descriptors(cause, "lock " + path_.string());
    throw config::error(why_unwritable(path_, cause));
  }
  keep_from_forks(file_.get());
}

bool file_lock::try_take(access kind) {
  const struct flock whole_file{
      .l_type = static_cast<short>(kind == access::shared ? F_RDLCK : F_WRLCK),
      .l_whence = SEEK_SET};
  if (fcntl(file_.get(), F_OFD_SETLK, &whole_file) == 0)
    return true;
  if (errno != EAGAIN && errno != EACCES)
    throw config::error(fmt::format(
        "cannot lock {}: {}; choose a folder on a file system that has locks, with --out",
        path_.string(), std::generic_category().message(errno)));
  return false;
}

void file_lock::take(access kind) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 5min;
  for (; !try_take(kind); std::this_thread::sleep_for(10ms))
    if (std::chrono::steady_clock::now() > deadline)
      throw config::error(
          fmt::format("another process has held {} for five minutes; end it, or choose another "
                      "folder with --out",
                      path_.string()));
}

} // namespace starling
