#include <array>
#include <cerrno>
#include <fstream>
#include <vector>

#include <fcntl.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <starling/config/error.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/shortage.hpp>

namespace starling {
namespace {

std::string_view remedy_for(int cause) {
  switch (cause) {
    case ENOENT:
      return "make its folder";
    case EACCES:
    case EPERM:
      return "give this user write permission there";
    case EROFS:
      return "mount it writable";
    case ENOTDIR:
    case EISDIR:
    case EEXIST:
      return "move what is in its way";
    default:
      return "make room";
  }
}

[[noreturn]] void fail_to_write(const std::filesystem::path& path) {
  const int cause = errno;
  throw_if_out_of_descriptors(cause, "write to " + path.string());
  throw std::runtime_error(why_unwritable(path, cause));
}

void write_all(const file_descriptor& out, std::span<const char> bytes,
               const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(out.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR)
      fail_to_write(path);
    bytes = bytes.subspan(static_cast<size_t>(std::max<ssize_t>(written, 0)));
  }
}

file_descriptor open_to_write(const std::filesystem::path& path, int flags) {
  file_descriptor out(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!out.is_open())
    fail_to_write(path);
  return out;
}

} // namespace

std::string why_unwritable(const std::filesystem::path& path, int cause,
                           std::string_view elsewhere) {
  return fmt::format("cannot write to {}: {}; {}, or {}", path.string(),
                     std::generic_category().message(cause), remedy_for(cause), elsewhere);
}

void require_writable(const std::filesystem::path& path, std::string_view elsewhere) {
  if (faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) == 0)
    return;
  const int cause = errno;
  const auto whole = absolute(path);
  if (cause != ENOENT)
    throw config::error(
        why_unwritable(whole.has_filename() ? whole : whole.parent_path(), cause, elsewhere));
  require_writable(whole.parent_path(), elsewhere);
}

void line_log::append(std::string_view line) {
  if (!out_.is_open())
    out_ = open_to_write(path_, O_APPEND);
  write_all(out_, line, path_);
}

sha256::sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  if (!context_ || EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) != 1)
    throw std::runtime_error("OpenSSL has no SHA-256; check its configuration");
}

void sha256::add(std::span<const char> bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string sha256::digest() const {
  const sha256 copy;
  std::array<unsigned char, 32> bytes{};
  EVP_MD_CTX_copy_ex(copy.context_.get(), context_.get());
  EVP_DigestFinal_ex(copy.context_.get(), bytes.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

atomic_file::atomic_file(std::filesystem::path path)
    : path_(std::move(path)),
      partial_path_(path_.string().append(partial_extension)),
      out_(open_to_write(partial_path_, O_TRUNC)) {}

atomic_file::~atomic_file() {
  if (out_.is_open())
    unlink(partial_path_.c_str());
}

void atomic_file::write(std::span<const char> bytes) {
  digest_.add(bytes);
  write_all(out_, bytes, path_);
}

void atomic_file::write(const tensor& values) {
  const auto host = values.to({});
  write({host.data<char>(), host.size_bytes()});
}

std::string atomic_file::commit() {
  if (fsync(out_.get()) != 0 || ::rename(partial_path_.c_str(), path_.c_str()) != 0)
    fail_to_write(path_);
  out_ = file_descriptor();
  // The new name must be on the disk before an older checkpoint is removed in its favour.
  const file_descriptor folder(open(absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  fsync(folder.get());
  return digest_.digest();
}

std::string sha256_of_file(const std::filesystem::path& path) {
  sha256 digest;
  std::vector<char> block(size_t{1} << 20U);
  for (std::ifstream in(path, std::ios::binary);
       in.read(block.data(), std::ssize(block)).gcount() > 0;)
    digest.add({block.data(), static_cast<size_t>(in.gcount())});
  return digest.digest();
}

void write_text_file(const std::filesystem::path& path, const std::string& text) {
  atomic_file out(path);
  out.write(text);
  out.commit();
}

} // namespace starling
