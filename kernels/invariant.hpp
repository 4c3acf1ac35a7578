#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>

namespace starling {

/// Stops the process, in every build, unless `holds`. It is for Starling's own bugs: what a user
/// or a peer can cause is an error or a counted rejection instead.
inline void invariant(bool holds, const char* claim,
                      std::source_location place = std::source_location::current()) {
  if (holds) [[likely]]
    return;
  (void)std::fprintf(stderr, "%s:%u: bug in Starling: expected that %s\n", place.file_name(),
                     place.line(), claim);
  std::abort();
}

} // namespace starling
