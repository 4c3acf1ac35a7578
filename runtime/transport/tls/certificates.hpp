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

/// The public half, in PEM, of the key in that file, which is made if it is not there.
std::string public_key_in(const std::filesystem::path& file);

/// The SHA-256 of the first certificate in that file, as 32 bytes.
std::string fingerprint_of(const std::filesystem::path& certificate);

/// The certificates in that file, without any key that is there too.
std::string certificates_in(const std::filesystem::path& file);

/// A certificate for a newcomer's key, followed by the `sponsor`'s own. It is a proxy certificate
/// (RFC 3820): a node's key signs it, so the authority's is not needed. It has the sponsor's common
/// name and then `name`, and lasts as long as the sponsor's.
std::string sponsored_certificate(const credential_files& sponsor, const std::string& name,
                                  const std::string& public_key);

} // namespace starling::wire
