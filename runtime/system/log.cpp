#include <atomic>

#include <unistd.h>

#include <fmt/chrono.h>
#include <nlohmann/json.hpp>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

constexpr std::string_view clear_line = "\r\033[K";

class json_formatter : public spdlog::formatter {
public:
  explicit json_formatter(std::string node) : node_(std::move(node)) {}

  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    using nlohmann::ordered_json;
    const auto since = entry.time.time_since_epoch();
    const ordered_json line{
        {"time", fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(since / std::chrono::seconds(1)),
                             since / std::chrono::milliseconds(1) % 1000)},
        {"level", fmt::to_string(spdlog::level::to_string_view(entry.level))},
        {"node", node_.empty() ? ordered_json() : ordered_json(node_)},
        {"text", fmt::to_string(entry.payload)}};
    out.append(line.dump(-1, ' ', false, ordered_json::error_handler_t::replace) + "\n");
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<json_formatter>(node_);
  }

private:
  std::string node_;
};

struct log_sinks {
  spdlog::sink_ptr screen = std::make_shared<spdlog::sinks::stderr_sink_mt>();
  std::shared_ptr<spdlog::sinks::dist_sink_mt> file =
      std::make_shared<spdlog::sinks::dist_sink_mt>();
  spdlog::logger both{"", {screen, file}};
  std::atomic<bool> is_json = false;
  std::atomic<bool> is_quiet = false;

  log_sinks() {
    set_form("");
    screen->set_level(spdlog::level::info);
    both.set_level(spdlog::level::debug);
    both.flush_on(spdlog::level::debug);
  }

  bool is_terminal() const { return !is_json && isatty(STDERR_FILENO) == 1; }

  void set_form(const std::string& node) {
    if (is_json) {
      both.set_formatter(std::make_unique<json_formatter>(node));
      return;
    }
    screen->set_pattern(fmt::format("{}%l: %v", is_terminal() ? clear_line : ""));
    file->set_pattern("%Y-%m-%d %T.%e %l: %v");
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
  sinks().is_quiet = quiet;
  sinks().screen->set_level(quiet ? spdlog::level::warn : spdlog::level::info);
  sinks().file->set_sinks({});
}

void shape_log(const config::log_table& keys) {
  if (keys.level)
    sinks().screen->set_level(
        std::max(spdlog::level::from_str(*keys.level),
                 sinks().is_quiet ? spdlog::level::warn : spdlog::level::debug));
  sinks().is_json = keys.is_json;
  sinks().set_form("");
}

void copy_log_to(const std::filesystem::path& file) {
  require_descriptors(1, "for the log");
  sinks().file->set_sinks({std::make_shared<spdlog::sinks::basic_file_sink_mt>(file.string())});
  sinks().set_form(file.parent_path().filename());
}

void show_progress(std::string_view line) {
  if (!sinks().screen->should_log(spdlog::level::info))
    return;
  if (sinks().is_json) {
    sinks().screen->log({"", spdlog::level::info, line});
    return;
  }
  const auto text =
      is_terminal() ? fmt::format("{}{}", clear_line, line) : fmt::format("{}\n", line);
  (void)std::fwrite(text.data(), 1, text.size(), stderr); // fmt would throw if the reader has gone.
}

bool is_terminal() {
  return sinks().is_terminal();
}

} // namespace starling
