#pragma once

#include <stdexcept>

namespace starling::config {

/// A mistake in a cluster file, in a file that it names, or on the command line. The message gives
/// the place, the cause and the fix.
class error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

} // namespace starling::config
