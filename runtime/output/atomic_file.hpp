#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include <starling/runtime/file_descriptor.hpp>

struct evp_md_ctx_st;

namespace starling {

/// Writes all of `bytes`, or throws `std::runtime_error` that names `path`.
void write_all(const file_descriptor& out, std::span<const char> bytes,
               const std::filesystem::path& path);

/// Creates or empties a file, or throws `std::runtime_error`.
file_descriptor create_file(const std::filesystem::path& path);

class sha256 {
public:
  sha256();

  void add(std::span<const char> bytes);
  /// In hexadecimal. Nothing more may be added.
  std::string finish();

private:
  std::shared_ptr<evp_md_ctx_st> context_;
};

/// A file that appears under its name whole or not at all. Failures throw `std::runtime_error`.
class atomic_file {
public:
  explicit atomic_file(std::filesystem::path path);
  atomic_file(const atomic_file&) = delete;
  atomic_file& operator=(const atomic_file&) = delete;
  ~atomic_file();

  void write(std::span<const char> bytes);

  /// Waits for the disk, gives the file its name, and returns its SHA-256.
  std::string commit();

private:
  std::filesystem::path path_;
  std::filesystem::path partial_path_;
  file_descriptor out_;
  sha256 digest_;
};

void write_text_file(const std::filesystem::path& path, const std::string& text);

} // namespace starling
