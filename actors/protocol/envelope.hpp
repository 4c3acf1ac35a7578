#pragma once

#include <limits>

#include <starling/config/member.hpp>

namespace starling {

/// A double that is serialised by its bits. CAF's own encoding changes NaN and denormals, and never
/// returns from an infinity.
struct exact_double {
  double value = std::numeric_limits<double>::quiet_NaN();
};

struct envelope {
  member from;
  member to;
  uint64_t incarnation = 0; ///< Differs each time that `from` starts. Never 0.
  uint64_t bytes_sent = 0;  ///< By this incarnation so far, this message included.
  int64_t epoch = 0;        ///< The highest that `from` knows. Its primary is server `epoch` mod n.
};

} // namespace starling
