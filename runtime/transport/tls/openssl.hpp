#pragma once

#include <memory>
#include <string>
#include <system_error>

#include <openssl/err.h>
#include <openssl/sha.h>
#include <openssl/x509.h>

// What the files that call OpenSSL share.

namespace starling::wire {

template <class T>
using owned = std::unique_ptr<T, void (*)(T*)>;

/// The first of this thread's errors, all of which are then forgotten.
inline std::string openssl_reason() {
  const auto code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code))
    return std::generic_category().message(ERR_GET_REASON(code));
  const char* text = ERR_reason_error_string(code);
  return text != nullptr ? text : "no reason given";
}

/// All that `write` puts into a BIO.
template <class Writer>
std::string text_from(Writer write) {
  const owned<BIO> out(BIO_new(BIO_s_mem()), BIO_free_all);
  write(out.get());
  char* text = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(out.get(), &text));
  return {text, size};
}

/// Its SHA-256, as 32 bytes.
inline std::string fingerprint_of(const X509* certificate) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  X509_digest(certificate, EVP_sha256(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

/// OpenSSL would otherwise wait for one on the terminal.
inline int no_passphrase(char* /*buffer*/, int /*size*/, int /*writes*/, void* /*data*/) {
  return -1;
}

} // namespace starling::wire
