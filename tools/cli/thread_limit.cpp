// A thread that cannot be started makes CAF abort, and makes OpenMP exit while other threads run.
// Neither names the limit, and neither has a hook. So the command wraps pthread_create,
// which they all call.

#include <cerrno>
#include <mutex>

#include <dlfcn.h>
#include <pthread.h>

#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/tools/cli/commands.hpp>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*work)(void*), void* argument) noexcept {
  static const auto create =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const int failure = create(thread, attributes, work, argument);
  if (failure != EAGAIN || starling::thread_failure_scope::is_open())
    return failure;
  static std::mutex first_to_fail;
  const std::scoped_lock lock(first_to_fail);
  starling::logger().error("cannot start a thread: {}", starling::thread_advice());
  std::_Exit(starling::cli::exit_failed);
}
