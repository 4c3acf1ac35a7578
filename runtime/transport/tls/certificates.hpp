#pragma once

#include <filesystem>
#include <string>

// Making keys and certificates, in PEM. A file that is there is never replaced, and only its owner
// can read a new one. Failures throw `std::runtime_error`.

namespace starling::wire {

struct credential_files {
  std::filesystem::path certificate;
  std::filesystem::path key;

  /// STEM.pem and STEM.key.
  static credential_files in(const std::filesystem::path& folder, const std::string& stem) {
    return {folder / (stem + ".pem"), folder / (stem + ".key")};
  }
};

void make_authority(const credential_files& files);

/// A certificate with `name` as its common name, for the key in `files` or else a new one.
void issue_certificate(const credential_files& authority, const credential_files& files,
                       const std::string& name, int days);

} // namespace starling::wire
