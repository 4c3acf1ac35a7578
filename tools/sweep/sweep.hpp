#pragma once

#include <starling/tools/cli/commands.hpp>

namespace starling::sweep {

struct options {
  std::vector<std::string> over;
  std::optional<std::string> grid_file;
  std::vector<std::string> metrics;
  int seeds = 0;
  int jobs = 0; ///< By default, one for each core or, for real runs, one.
  bool is_real = false;
};

/// `starling sweep`. Returns its exit code.
int run(const cli::options& given, const options& wanted);

} // namespace starling::sweep
