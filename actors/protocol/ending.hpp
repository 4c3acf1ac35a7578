#pragma once

#include <cstdint>
#include <string>

namespace starling {

enum class run_status : uint8_t { finished, failed, interrupted };

inline std::string_view name_of(run_status status) {
  if (status == run_status::finished)
    return "finished";
  return status == run_status::interrupted ? "interrupted" : "failed";
}

/// How a run has ended, for all members or for one.
struct ending {
  run_status status = run_status::finished;
  std::string reason;        ///< For a failure: the cause, the place and the fix.
  bool has_quit = false;     ///< The application has ended its loop before the run was over.
  bool has_diverged = false; ///< The failure is that training has diverged.

  std::string reason_or_status() const {
    return reason.empty() ? std::string(name_of(status)) : reason;
  }
};

} // namespace starling
