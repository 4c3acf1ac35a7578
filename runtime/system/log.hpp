#pragma once

#include <filesystem>

#include <spdlog/logger.h>

#include <starling/config/cluster.hpp>

namespace starling {

/// Starling has a logger of its own, since spdlog's default logger belongs to the application. It
/// writes to stderr.
spdlog::logger& logger();

void start_logging(bool quiet);
/// Applies [log]. Its level cannot make a `quiet` log print more than warnings.
void shape_log(const config::log_table& keys);
/// From now on, the whole log also goes to `file`, which is in the folder of this process's node.
void copy_log_to(const std::filesystem::path& file);

/// Writes a line on stderr alone, unless the level is above `info`. On a terminal it replaces the
/// previous one.
void show_progress(std::string_view line);
/// Whether stderr is a terminal that gets text.
bool is_terminal();

} // namespace starling
