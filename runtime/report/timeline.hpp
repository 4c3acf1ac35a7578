#pragma once

#include <span>
#include <string>
#include <vector>

#include <starling/runtime/report/run_files.hpp>

namespace starling::reporting {

/// At most `count_max` actors, in their order. Servers and those in trouble are the last to go.
std::vector<const actor_record*> notable_actors(const run_files& run, size_t count_max);

/// A lane for each of `actors`. Marks beyond about `bytes_max` of HTML are left out, and counted.
std::string timeline(const run_files& run, std::span<const actor_record* const> actors,
                     size_t bytes_max);

} // namespace starling::reporting
