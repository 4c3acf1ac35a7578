// How a machine gets its identity in an open run, and has it renewed.

#pragma once

#include <filesystem>
#include <optional>

#include <starling/runtime/node/launch/membership.hpp>
#include <starling/runtime/storage/folder/file_lock.hpp>
#include <starling/runtime/transport/admission/token.hpp>

namespace starling::cli {

/// One of the identities in a folder. Each process on a machine needs its own.
struct identity_folder {
  std::filesystem::path path;
  file_lock lock;

  /// The first that no other process is using, which may be a new and empty one.
  static identity_folder take_first_free(const std::filesystem::path& out);
};

/// Fills the folder with a key, a certificate and the run's settings. An identity that is there
/// already is kept if the run still accepts it, and then no token is spent. Throws `config::error`
/// for a refusal, and `std::runtime_error` if no node answers in time.
membership enrol(const std::filesystem::path& folder, const std::optional<wire::token>& token,
                 duration limit);

} // namespace starling::cli
