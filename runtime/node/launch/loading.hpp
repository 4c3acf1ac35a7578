#pragma once

#include <starling/runtime/node/hosting/options.hpp>

// From a cluster file to a plan, with warnings of what is legal but unwise.

namespace starling {

/// The file, as the options change it. Throws `config::error`.
config::document load_file(const host_options& given);

/// Also shapes the log as the file asks. Throws `config::error`.
plan load_plan(const host_options& given);

/// Those that depend on the model. `load_plan` gives them unless that is external.
void warn_of_cautions(const plan& run);

} // namespace starling
