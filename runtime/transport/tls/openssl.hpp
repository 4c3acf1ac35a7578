#pragma once

#include <memory>
#include <string>
#include <system_error>

#include <openssl/err.h>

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

/// OpenSSL would otherwise wait for one on the terminal.
inline int no_passphrase(char* /*buffer*/, int /*size*/, int /*writes*/, void* /*data*/) {
  return -1;
}

} // namespace starling::wire
