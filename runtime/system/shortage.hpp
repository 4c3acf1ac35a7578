#pragma once

#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

// Running out of file descriptors or of threads: noticing it in time, and naming the limit.

namespace starling {

/// A limit has been reached. The text names the limit and the fix.
class shortage : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// Whether it is a `shortage`, or a `std::system_error` for descriptors or threads that have run
/// out. Some libraries give that cause only in words: call `require_descriptors` before them.
bool is_shortage(const std::exception& failure);

/// The exception's text. For a shortage, it ends with the limit and the fix.
std::string explained(const std::exception& failure);

/// Throws `shortage` if that `errno` says so. `action` is such as "open a socket".
void throw_if_out_of_descriptors(int error, std::string_view action);

/// Connections leave so many descriptors free, for checkpoints and results.
constexpr size_t descriptors_reserved = 4;

bool has_free_descriptors(size_t count);
/// The limit on descriptors, and how to raise it.
std::string descriptor_advice();
/// Throws `shortage` unless so many are free. `purpose` is such as "to start".
void require_descriptors(size_t count, std::string_view purpose);

/// The limits on threads and processes, and how to raise them.
std::string thread_advice();
/// Throws `shortage` unless so many more threads can run at once.
void require_threads(size_t count);

/// While this object lives, its thread copes with a thread that cannot be started. CAF, OpenMP and
/// LibTorch do not, so the `starling` command ends the process for them, with the reason.
class thread_failure_scope {
public:
  thread_failure_scope();
  thread_failure_scope(const thread_failure_scope&) = delete;
  thread_failure_scope& operator=(const thread_failure_scope&) = delete;
  ~thread_failure_scope();

  static bool is_open();
};

/// Throws `shortage`.
template <class Thread = std::thread, class Work>
Thread start_thread(Work work) {
  const thread_failure_scope coping;
  try {
    return Thread(std::move(work));
  } catch (const std::system_error&) {
    throw shortage("cannot start a thread: " + thread_advice());
  }
}

} // namespace starling
