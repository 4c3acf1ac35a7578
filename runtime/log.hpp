#pragma once

#include <filesystem>

#include <spdlog/logger.h>

namespace starling {

/// Starling's own, since spdlog's default logger belongs to the application. It writes to stderr.
spdlog::logger& logger();

void start_logging(bool quiet);
/// From now on, the log also goes to `file`, however quiet the screen is.
void copy_log_to(const std::filesystem::path& file);

bool is_terminal();
/// Of a progress line that the terminal shows.
constexpr std::string_view clear_line = "\r\033[K";

} // namespace starling
