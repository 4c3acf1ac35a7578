#include <climits>
#include <mutex>
#include <vector>

#include <fcntl.h>
#include <sys/resource.h>

#include <fmt/format.h>

#include <starling/runtime/system/cgroups.hpp>
#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

thread_local bool copes_with_thread_failure = false;

rlim_t soft_limit(int resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

bool is_file_table_full() {
  const file_descriptor probe(open("/", O_PATH | O_CLOEXEC));
  return !probe.is_open() && errno == ENFILE;
}

constexpr auto file_table_advice =
    "this machine has too many files open; close some, or raise the sysctl fs.file-max";

/// Empty unless the exception carries the code of a shortage.
std::string advice_for(const std::exception& failure) {
  const auto* refused = dynamic_cast<const std::system_error*>(&failure);
  if (refused == nullptr)
    return "";
  if (refused->code() == std::errc::too_many_files_open_in_system)
    return file_table_advice;
  if (refused->code() == std::errc::too_many_files_open)
    return descriptor_advice();
  return refused->code() == std::errc::resource_unavailable_try_again ? thread_advice() : "";
}

} // namespace

bool is_shortage(const std::exception& failure) {
  return dynamic_cast<const shortage*>(&failure) != nullptr || !advice_for(failure).empty();
}

std::string explained(const std::exception& failure) {
  const auto advice = advice_for(failure);
  return advice.empty() ? failure.what() : fmt::format("{}; {}", failure.what(), advice);
}

void throw_if_out_of_descriptors(int error, std::string_view action) {
  if (error == EMFILE || error == ENFILE)
    throw shortage(fmt::format("cannot {}: {}", action, descriptor_advice()));
}

// Opening that many descriptors would take them from other threads for a moment. Linux hands out
// the lowest free number, so the search from the top is short unless they are nearly all taken.
bool has_free_descriptors(size_t count) {
  size_t found = 0;
  for (auto number = static_cast<int>(std::min<rlim_t>(soft_limit(RLIMIT_NOFILE), INT_MAX));
       found < count && number > 0;)
    found += fcntl(--number, F_GETFD) < 0 ? 1 : 0;
  return found == count && !is_file_table_full();
}

std::string descriptor_advice() {
  if (is_file_table_full())
    return file_table_advice;
  return fmt::format(
      "too many open files: `ulimit -n` allows this process {}; raise it, or LimitNOFILE under "
      "systemd, or --ulimit nofile under Docker",
      soft_limit(RLIMIT_NOFILE));
}

void require_descriptors(size_t count, std::string_view purpose) {
  if (!has_free_descriptors(count))
    throw shortage(fmt::format("cannot open {} more file descriptors {}: {}", count, purpose,
                               descriptor_advice()));
}

// Linux gives the same error for each of these limits, and for a stack that cannot be mapped.
std::string thread_advice() {
  const auto shown = [](rlim_t limit) {
    return limit == RLIM_INFINITY ? "unlimited" : std::to_string(limit);
  };
  const auto in_container = pids_max();
  const rlim_t memory = soft_limit(RLIMIT_AS);
  return fmt::format(
      "too many threads and processes: `ulimit -u` is {}, {}and the container's pids.max is {}; "
      "raise the limit that is reached, or lower run.threads or the number of workers here",
      shown(soft_limit(RLIMIT_NPROC)),
      memory == RLIM_INFINITY ? "" : fmt::format("`ulimit -v` is {}, ", memory / 1024),
      shown(in_container ? static_cast<rlim_t>(*in_container) : RLIM_INFINITY));
}

void require_threads(size_t count) {
  std::mutex finish;
  std::vector<std::jthread> probes;
  const std::scoped_lock until_all_run(finish);
  while (probes.size() < count)
    probes.push_back(start_thread<std::jthread>([&] { const std::scoped_lock wait(finish); }));
}

thread_failure_scope::thread_failure_scope() {
  copes_with_thread_failure = true;
}

thread_failure_scope::~thread_failure_scope() {
  copes_with_thread_failure = false;
}

bool thread_failure_scope::is_open() {
  return copes_with_thread_failure;
}

} // namespace starling
