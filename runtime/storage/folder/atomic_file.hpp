#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include <starling/kernels/tensor.hpp>
#include <starling/runtime/system/file_descriptor.hpp>

struct evp_md_ctx_st;

namespace starling {

/// Ends the name of a file while it is being written. No file of a user's has this ending.
constexpr std::string_view partial_extension = ".starling-partial";

/// The place, the cause and the remedy, for that `errno`. `elsewhere` is how to avoid the place.
std::string why_unwritable(const std::filesystem::path& path, int cause,
                           std::string_view elsewhere = "choose another --out");

/// Throws `config::error` unless this process may write to `path` or, if that is not there yet, to
/// the nearest folder above it that is.
void require_writable(const std::filesystem::path& path,
                      std::string_view elsewhere = "choose another --out");

/// A file that grows by whole lines, also when several processes add to it. The first line creates
/// it.
class line_log {
public:
  explicit line_log(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }

  /// `line` ends in a newline. Throws `std::runtime_error`.
  void append(std::string_view line);

private:
  std::filesystem::path path_;
  file_descriptor out_;
};

class sha256 {
public:
  sha256();

  void add(std::span<const char> bytes);
  /// Of all that was added so far, in hexadecimal.
  std::string digest() const;

private:
  std::shared_ptr<evp_md_ctx_st> context_;
};

/// The first 16 digits of a SHA-256: enough to tell two things apart, and short enough to print.
inline std::string short_digest(const std::string& digest) {
  return digest.substr(0, 16);
}

/// A file that cannot be read counts as empty.
std::string sha256_of_file(const std::filesystem::path& path);

/// A file that appears under its name whole or not at all. Failures throw `std::runtime_error`.
class atomic_file {
public:
  explicit atomic_file(std::filesystem::path path);
  atomic_file(const atomic_file&) = delete;
  atomic_file& operator=(const atomic_file&) = delete;
  ~atomic_file();

  void write(std::span<const char> bytes);
  void write(const tensor& values);
  std::string digest_so_far() const { return digest_.digest(); }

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
