#include <fmt/format.h>

#include <starling/runtime/report/report.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {

int report_command(const std::vector<std::filesystem::path>& folders,
                   const std::optional<std::string>& out) {
  const auto page = report_page(folders);
  const auto usual = (folders.size() == 1 ? folders.front() : "") / "report.html";
  const std::filesystem::path file = out.value_or(usual);
  if (is_directory(file))
    throw config::error(fmt::format("--out {}: is a folder; name the page, as in {}", file.string(),
                                    (file / "report.html").string()));
  if (exists(symlink_status(file)) && !is_report(file))
    throw config::error(fmt::format(
        "{} is not a report of Starling's, and would be lost; move it, or name another page with "
        "--out",
        file.string()));
  write_text_file(absolute(file), page);
  fmt::print("{}\n", file.string());
  return exit_finished;
}

} // namespace starling::cli
