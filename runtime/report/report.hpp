#pragma once

#include <filesystem>
#include <span>
#include <string>

namespace starling {

/// One self-contained HTML page that shows the runs in these `out` folders side by side. The same
/// files give the same page. Throws `config::error` if a folder holds no run, or a broken summary.
std::string report_page(std::span<const std::filesystem::path> folders);

} // namespace starling
