// nodes/NAME/admissions.json: whom a run lets in, and who votes for its primary. It is apart from
// the checkpoints, since a run that goes back to one must not forget a token's use or an eviction.

#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <starling/actors/protocol/admission_desk.hpp>

namespace starling {

struct stored_admissions {
  admissions admitted;
  std::string outline;             ///< Of the nodes that the ranks in the rolls are of.
  std::map<int, voter_roll> rolls; ///< By server.

  bool operator==(const stored_admissions&) const = default;

  std::string to_json() const;

  /// Throws `std::runtime_error`.
  static stored_admissions from_json(const std::string& text);
};

/// Empty if there is no such file. Throws `config::error`.
stored_admissions read_admissions(const std::filesystem::path& file);

} // namespace starling
