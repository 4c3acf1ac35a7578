#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <starling/runtime/transport/frames/byte_stream.hpp>
#include <starling/runtime/transport/tls/certificates.hpp>

struct bio_st;
struct ssl_st;
struct ssl_ctx_st;

namespace starling::wire {

/// A process's certificate and key, and the authority that it trusts. Only TLS 1.3 is spoken. Files
/// that are replaced are used from the next connection on. Thread-safe.
class tls_context {
public:
  /// Callers must show a certificate, unless it `hears_strangers`, who come with a token. Throws
  /// `std::runtime_error`, with the file.
  tls_context(std::filesystem::path authority, credential_files own, bool hears_strangers = false);

  /// For a stranger, who has no certificate, and knows the authority only by its fingerprint.
  explicit tls_context(std::string fingerprint);

  const std::filesystem::path& authority_file() const { return authority_; }

  const credential_files& own_files() const { return own_; }

  /// The common name in its own certificate.
  std::string identity() const;
  /// Why others will refuse its certificate, now or within a week. Empty if they will not.
  std::string doubt() const;

private:
  friend class tls_stream;

  using file_times = std::array<std::filesystem::file_time_type, 3>;

  file_times times_of_files() const;
  std::shared_ptr<ssl_ctx_st> load() const;
  std::shared_ptr<ssl_ctx_st> current() const;

  std::filesystem::path authority_;
  credential_files own_;
  bool hears_strangers_ = false;
  std::string fingerprint_;
  mutable std::mutex mutex_;
  mutable file_times loaded_at_;
  mutable std::shared_ptr<ssl_ctx_st> context_;
};

/// TLS over another stream. Failures throw `protocol_error`, and are a `refusal` if they are about
/// a certificate. The other end has then been sent the alert that says so.
class tls_stream : public byte_stream {
public:
  /// AES-GCM is safe for 2^24.5 records under one key (RFC 8446, 5.5), and OpenSSL does not count.
  static constexpr size_t usual_records_per_key = size_t{1} << 20U;

  tls_stream(const tls_context& own, byte_stream& below, bool is_caller,
             size_t records_per_key = usual_records_per_key);
  tls_stream(const tls_stream&) = delete;
  tls_stream& operator=(const tls_stream&) = delete;

  /// Takes the handshake as far as it can go for now. Returns whether it is done.
  bool shake_hands();
  /// The common name in the other end's certificate, once the handshake is done. It is empty for a
  /// stranger, and has the form that `sponsored_identity` reads for a node of an open group.
  std::string identity() const;

  size_t read(std::span<char> room) override;
  void write(std::span<const char> head, std::span<const char> body) override;

private:
  static int fetch(bio_st* source, char* room, size_t size, size_t* count);
  static int stage(bio_st* sink, const char* bytes, size_t size, size_t* count);

  /// Sends what an OpenSSL call has written, and throws if the call has failed.
  void settle(int result);

  byte_stream& below_;
  std::vector<char> first_bytes_; ///< From the other end, to tell whether they are TLS at all.
  std::vector<char> staged_;      ///< Records are sent together, to save system calls.
  std::shared_ptr<ssl_st> session_;
  size_t records_per_key_;
  size_t records_ = 0; ///< Written under the present key.
};

} // namespace starling::wire
