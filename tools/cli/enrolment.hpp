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
  membership member;
};

/// Gives this process a key, a certificate and the run's settings, under `out`. An identity that is
/// there, is free and is still accepted is used again, and then no token is spent. Throws
/// `config::error` for a refusal, and `std::runtime_error` if no node answers in time.
identity_folder enrol(const std::filesystem::path& out, const std::optional<wire::token>& token,
                      duration limit);

} // namespace starling::cli
