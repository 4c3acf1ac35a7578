#include <algorithm>
#include <cstring>
#include <sstream>

#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/transport/admission/token.hpp>

// A token is its prefix and then, in base64url: the secret, the fingerprint, the time in 8 bytes,
// the names and addresses with spaces between them, and 4 bytes of the SHA-256 of all that.

namespace starling::wire {
namespace {

constexpr std::string_view token_prefix = "starling1_";
constexpr size_t checksum_bytes = 4;
constexpr size_t fixed_bytes = token::secret_bytes + token::fingerprint_bytes + sizeof(int64_t);

unsigned char* bytes_in(std::string& text) {
  return reinterpret_cast<unsigned char*>(text.data());
}

std::string checksum_of(std::string bytes) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(bytes_in(bytes), bytes.size(), bytes_in(digest));
  return digest.substr(0, checksum_bytes);
}

std::string to_base64url(std::string bytes) {
  std::string text(bytes.size() / 3 * 4 + 5, '\0');
  text.resize(EVP_EncodeBlock(bytes_in(text), bytes_in(bytes), static_cast<int>(bytes.size())));
  std::erase(text, '=');
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  return text;
}

/// Empty if it is not base64url.
std::string from_base64url(std::string text) {
  const size_t size = text.size() * 3 / 4;
  std::ranges::replace(text, '-', '+');
  std::ranges::replace(text, '_', '/');
  text.resize((text.size() + 3) / 4 * 4, '=');
  std::string bytes(text.size(), '\0');
  const int count = EVP_DecodeBlock(bytes_in(bytes), bytes_in(text), static_cast<int>(text.size()));
  return count < 0 ? "" : bytes.substr(0, size);
}

} // namespace

std::string token::encode() const {
  auto bytes = secret + fingerprint;
  bytes.append(reinterpret_cast<const char*>(&expires), sizeof(expires));
  for (const auto& [node, where] : admitters)
    bytes += fmt::format("{} {} ", node, to_string(where));
  bytes.pop_back();
  return std::string(token_prefix) + to_base64url(bytes + checksum_of(bytes));
}

token token::decode(std::string_view text) {
  std::string word(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0, text_bytes_max));
  std::erase_if(word, [](char next) {
    return std::string_view(" \t\r\n\"'=").find(next) != std::string_view::npos;
  });
  if (!word.starts_with(token_prefix))
    throw config::error(fmt::format(
        "it is not a token, which begins with {}; make one with `starling invite`", token_prefix));
  const config::error damage(
      "the token is damaged or cut short; copy all of it again, or make another");
  auto bytes = from_base64url(word.substr(token_prefix.size()));
  if (bytes.size() <= fixed_bytes + checksum_bytes ||
      !bytes.ends_with(checksum_of(bytes.substr(0, bytes.size() - checksum_bytes))))
    throw config::error(damage);
  bytes.resize(bytes.size() - checksum_bytes);
  token result{.secret = bytes.substr(0, secret_bytes),
               .fingerprint = bytes.substr(secret_bytes, fingerprint_bytes)};
  std::memcpy(&result.expires, &bytes[secret_bytes + fingerprint_bytes], sizeof(result.expires));
  std::istringstream words(bytes.substr(fixed_bytes));
  for (std::string node, where; words >> node >> where;) {
    const auto address = config::parse_address(where);
    if (!address || !config::is_made_of(node, "-_."))
      throw config::error(damage);
    result.admitters.push_back({node, *address});
  }
  if (result.admitters.empty())
    throw config::error(damage);
  return result;
}

std::string random_bytes(size_t count) {
  std::string bytes(count, '\0');
  if (RAND_bytes(bytes_in(bytes), static_cast<int>(count)) != 1)
    throw std::runtime_error("the system gives no random numbers");
  return bytes;
}

std::string to_hex(std::string_view bytes) {
  std::string text;
  for (const char next : bytes)
    text += fmt::format("{:02x}", static_cast<unsigned char>(next));
  return text;
}

} // namespace starling::wire
