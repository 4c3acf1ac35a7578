#include <unistd.h>

#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <starling/runtime/log.hpp>

namespace starling {
namespace {

struct log_sinks {
  spdlog::sink_ptr screen = std::make_shared<spdlog::sinks::stderr_sink_mt>();
  std::shared_ptr<spdlog::sinks::dist_sink_mt> file =
      std::make_shared<spdlog::sinks::dist_sink_mt>();
  spdlog::logger both{"", {screen, file}};

  log_sinks() {
    screen->set_pattern(fmt::format("{}%l: %v", is_terminal() ? clear_line : ""));
    screen->set_level(spdlog::level::info);
    both.set_level(spdlog::level::debug);
    both.flush_on(spdlog::level::debug);
  }
};

log_sinks& sinks() {
  static log_sinks once;
  return once;
}

} // namespace

spdlog::logger& logger() {
  return sinks().both;
}

void start_logging(bool quiet) {
  sinks().screen->set_level(quiet ? spdlog::level::warn : spdlog::level::info);
  sinks().file->set_sinks({});
}

void copy_log_to(const std::filesystem::path& file) {
  const auto sink = std::make_shared<spdlog::sinks::basic_file_sink_mt>(file.string());
  sink->set_pattern("%Y-%m-%d %T.%e %l: %v");
  sinks().file->set_sinks({sink});
}

bool is_terminal() {
  return isatty(STDERR_FILENO) == 1;
}

} // namespace starling
