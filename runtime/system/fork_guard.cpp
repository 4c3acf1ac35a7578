#include <map>
#include <mutex>
#include <optional>

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <starling/runtime/system/fork_guard.hpp>

namespace starling {
namespace {

/// Tells whether a number still stands for the same thing: CAF closes sockets without telling us.
using identity = std::optional<std::pair<dev_t, ino_t>>;

identity identity_of(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 ? identity({status.st_dev, status.st_ino}) : std::nullopt;
}

struct registry {
  std::mutex mutex;
  std::map<int, identity> guarded;
};

registry& open_descriptors() {
  static auto* const instance = new registry; // A fork may come while the program exits.
  return *instance;
}

// The descriptors become /dev/null and stay open. If their numbers were reused, a later close by
// their old owner would close a file of the child's.
void let_go_in_child() {
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const auto& [descriptor, original] : open_descriptors().guarded)
    if (original && identity_of(descriptor) == original)
      dup3(nothing, descriptor, O_CLOEXEC);
  close(nothing);
  open_descriptors().mutex.unlock();
}

} // namespace

void keep_from_forks(int descriptor) {
  [[maybe_unused]] static const int once =
      pthread_atfork([] { open_descriptors().mutex.lock(); },
                     [] { open_descriptors().mutex.unlock(); }, let_go_in_child);
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(open_descriptors().mutex);
  open_descriptors().guarded[descriptor] = identity_of(descriptor);
}

} // namespace starling
