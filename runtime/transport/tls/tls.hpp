#pragma once

#include <memory>
#include <string>
#include <vector>

#include <starling/runtime/transport/frames/byte_stream.hpp>
#include <starling/runtime/transport/tls/certificates.hpp>

struct bio_st;
struct ssl_st;
struct ssl_ctx_st;

namespace starling::wire {

/// A process's certificate and key, and the authority that it trusts. Only TLS 1.3 is spoken, and
/// both ends must show a certificate.
class tls_context {
public:
  /// Throws `std::runtime_error`, with the file.
  tls_context(const std::filesystem::path& authority, const credential_files& own);

  /// The common name in its own certificate.
  std::string identity() const;
  /// Why others will refuse its certificate, now or within a week. Empty if they will not.
  std::string doubt() const;

private:
  friend class tls_stream;

  std::shared_ptr<ssl_ctx_st> context_;
};

/// TLS over another stream. Failures throw `protocol_error`, and are a `refusal` if they are about
/// a certificate. The other end has then been sent the alert that says so.
class tls_stream : public byte_stream {
public:
  tls_stream(const tls_context& own, byte_stream& below, bool is_caller);
  tls_stream(const tls_stream&) = delete;
  tls_stream& operator=(const tls_stream&) = delete;

  /// Takes the handshake as far as it can go for now. Returns whether it is done.
  bool shake_hands();
  /// The common name in the other end's certificate, once the handshake is done.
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
};

} // namespace starling::wire
