#include <fmt/format.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <starling/runtime/system/log.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/tls/openssl.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

namespace starling::wire {
namespace {

constexpr size_t telling_bytes = 3;
constexpr size_t read_ahead_bytes = size_t{128} << 10U;
constexpr time_t week_seconds = time_t{7} * 24 * 3600;

/// Empty unless there is exactly one or, in a proxy certificate, the sponsor's and its own.
std::string common_name_of(X509* certificate) {
  if (certificate == nullptr)
    return "";
  const auto* subject = X509_get_subject_name(certificate);
  std::vector<std::string> names;
  for (int index = -1; (index = X509_NAME_get_index_by_NID(subject, NID_commonName, index)) >= 0;) {
    const auto* text = X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index));
    names.emplace_back(reinterpret_cast<const char*>(ASN1_STRING_get0_data(text)),
                       static_cast<size_t>(ASN1_STRING_length(text)));
  }
  const bool is_proxy = (X509_get_extension_flags(certificate) & unsigned{EXFLAG_PROXY}) != 0;
  return names.size() == (is_proxy ? 2 : 1) ? fmt::to_string(fmt::join(names, "/")) : "";
}

std::shared_ptr<SSL_CTX> make_context() {
  std::shared_ptr<SSL_CTX> made(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  auto* context = made.get();
  // So that ca.pem can be an intermediate, and its root's other certificates stay out.
  X509_STORE_set_flags(
      SSL_CTX_get_cert_store(context),
      unsigned{X509_V_FLAG_PARTIAL_CHAIN} | unsigned{X509_V_FLAG_ALLOW_PROXY_CERTS});
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_num_tickets(context, 0); // Each connection proves itself afresh.
  SSL_CTX_set_read_ahead(context, 1);
  SSL_CTX_set_default_read_buffer_len(context, read_ahead_bytes);
  return made;
}

/// Trusts the one certificate in the other end's chain that has the fingerprint.
int verify_by_fingerprint(X509_STORE_CTX* check, void* fingerprint) {
  auto* chain = X509_STORE_CTX_get0_untrusted(check);
  for (int index = 0; index < sk_X509_num(chain); ++index)
    if (auto* next = sk_X509_value(chain, index);
        fingerprint_of(next) == *static_cast<const std::string*>(fingerprint))
      X509_STORE_add_cert(X509_STORE_CTX_get0_store(check), next);
  return X509_verify_cert(check);
}

constexpr auto renewal = "remove that .pem, and run `starling certs` again";
constexpr auto one_authority = "give all nodes the same ca.pem, and certificates from it";

/// What is wrong with a certificate, by OpenSSL's verdict on it.
std::string flaw_of(long verdict) {
  if (verdict == X509_V_ERR_CERT_HAS_EXPIRED)
    return fmt::format("has expired; {}", renewal);
  if (verdict == X509_V_ERR_CERT_NOT_YET_VALID)
    return "is not valid yet; set the machines' clocks";
  if (verdict == X509_V_ERR_INVALID_PURPOSE)
    return "is not for this use; have it issued for both serverAuth and clientAuth";
  return fmt::format("is not from the authority in ca.pem ({}); {}",
                     X509_verify_cert_error_string(verdict), one_authority);
}

[[noreturn]] void explain_failure(const SSL* session) {
  const int code = ERR_GET_REASON(ERR_peek_error());
  const auto reason = openssl_reason();
  const long verdict = SSL_get_verify_result(session);
  if (verdict == X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN ||
      verdict == X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY)
    throw foreign_authority("its certificate " + flaw_of(verdict));
  if (verdict != X509_V_OK)
    throw refusal("its certificate " + flaw_of(verdict));
  switch (code) {
    case SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE:
      throw refusal("it has shown no certificate; make it one with `starling certs`");
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
      throw refusal(fmt::format("it finds that our certificate has expired; {}", renewal));
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
    case SSL_R_TLSV1_ALERT_DECRYPT_ERROR:
      throw refusal(fmt::format("it finds that our certificate is from another authority; {}",
                                one_authority));
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
      throw refusal(fmt::format("it refuses our certificate ({}); its log says why", reason));
    default:
      throw protocol_error("TLS 1.3 has failed: " + reason);
  }
}

} // namespace

tls_context::tls_context(std::filesystem::path authority, credential_files own,
                         bool hears_strangers)
    : authority_(std::move(authority)),
      own_(std::move(own)),
      hears_strangers_(hears_strangers),
      loaded_at_(times_of_files()),
      context_(load()) {}

tls_context::tls_context(std::string fingerprint)
    : fingerprint_(std::move(fingerprint)), loaded_at_(times_of_files()), context_(make_context()) {
  SSL_CTX_set_cert_verify_callback(context_.get(), verify_by_fingerprint, &fingerprint_);
}

tls_context::file_times tls_context::times_of_files() const {
  std::error_code is_absent;
  return {last_write_time(authority_, is_absent), last_write_time(own_.certificate, is_absent),
          last_write_time(own_.key, is_absent)};
}

std::shared_ptr<ssl_ctx_st> tls_context::current() const {
  const std::scoped_lock lock(mutex_);
  if (const auto times = times_of_files(); std::exchange(loaded_at_, times) != times) {
    try {
      context_ = load();
      logger().info("using the renewed {}", own_.certificate.string());
    } catch (const std::runtime_error& failure) { // The files may be only half replaced.
      logger().warn("{}; going on with the old certificate", failure.what());
    }
  }
  return context_;
}

std::shared_ptr<ssl_ctx_st> tls_context::load() const {
  auto made = make_context();
  auto* context = made.get();
  const auto expect = [](int result, const std::filesystem::path& file, const char* what) {
    if (result != 1)
      throw std::runtime_error(
          fmt::format("{} must be readable, and {} ({})", file.string(), what, openssl_reason()));
  };
  ERR_clear_error();
  SSL_CTX_set_default_passwd_cb(context, no_passphrase);
  expect(SSL_CTX_load_verify_file(context, authority_.c_str()), authority_,
         "the authority's certificate, in PEM");
  expect(SSL_CTX_use_certificate_chain_file(context, own_.certificate.c_str()), own_.certificate,
         "a certificate in PEM");
  expect(SSL_CTX_use_PrivateKey_file(context, own_.key.c_str(), SSL_FILETYPE_PEM), own_.key,
         "its certificate's key, in PEM and without a passphrase");
  expect(SSL_CTX_check_private_key(context), own_.key, "its certificate's key");
  if (hears_strangers_) // They must be shown the authority's certificate too.
    SSL_CTX_build_cert_chain(context, unsigned{SSL_BUILD_CHAIN_FLAG_UNTRUSTED} |
                                          unsigned{SSL_BUILD_CHAIN_FLAG_IGNORE_ERROR});
  else
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  ERR_clear_error();
  return made;
}

std::string tls_context::identity() const {
  return common_name_of(SSL_CTX_get0_certificate(current().get()));
}

std::string tls_context::doubt() const {
  const auto context = current();
  auto* own = SSL_CTX_get0_certificate(context.get());
  STACK_OF(X509)* chain = nullptr;
  SSL_CTX_get0_chain_certs(context.get(), static_cast<void*>(&chain));
  const owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(context.get()), own, chain);
  if (X509_verify_cert(check.get()) != 1)
    return flaw_of(X509_STORE_CTX_get_error(check.get()));
  time_t soon = time(nullptr) + week_seconds;
  return X509_cmp_time(X509_get0_notAfter(own), &soon) < 0
             ? fmt::format("expires within a week; {}", renewal)
             : "";
}

tls_stream::tls_stream(const tls_context& own, byte_stream& below, bool is_caller,
                       size_t records_per_key)
    : below_(below),
      session_(SSL_new(own.current().get()), SSL_free),
      records_per_key_(records_per_key) {
  static const BIO_METHOD* const method = [] {
    auto* made = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "starling");
    BIO_meth_set_read_ex(made, fetch);
    BIO_meth_set_write_ex(made, stage);
    BIO_meth_set_ctrl(
        made, [](BIO*, int order, long, void*) -> long { return order == BIO_CTRL_FLUSH ? 1 : 0; });
    return made;
  }();
  auto* both_ways = BIO_new(method);
  BIO_set_data(both_ways, this);
  SSL_set_bio(session_.get(), both_ways, both_ways);
  (is_caller ? SSL_set_connect_state : SSL_set_accept_state)(session_.get());
}

int tls_stream::fetch(bio_st* source, char* room, size_t size, size_t* count) {
  auto& self = *static_cast<tls_stream*>(BIO_get_data(source));
  *count = self.below_.read({room, size});
  auto& first = self.first_bytes_;
  first.insert(first.end(), room, room + std::min(*count, telling_bytes - first.size()));
  BIO_clear_retry_flags(source);
  if (*count == 0)
    BIO_set_retry_read(source);
  return *count > 0 ? 1 : 0;
}

int tls_stream::stage(bio_st* sink, const char* bytes, size_t size, size_t* count) {
  auto& staged = static_cast<tls_stream*>(BIO_get_data(sink))->staged_;
  staged.insert(staged.end(), bytes, bytes + size);
  *count = size;
  return 1;
}

void tls_stream::settle(int result) {
  const int outcome = SSL_get_error(session_.get(), result);
  if (first_bytes_.size() == telling_bytes && !looks_like_tls(first_bytes_)) {
    ERR_clear_error();
    throw tls_mismatch(true);
  }
  if (!staged_.empty())
    below_.write(staged_, {});
  staged_.clear();
  if (outcome == SSL_ERROR_ZERO_RETURN)
    throw protocol_error("it hung up");
  if (outcome != SSL_ERROR_NONE && outcome != SSL_ERROR_WANT_READ)
    explain_failure(session_.get());
}

bool tls_stream::shake_hands() {
  if (SSL_is_init_finished(session_.get()) == 0) {
    ERR_clear_error();
    settle(SSL_do_handshake(session_.get()));
  }
  return SSL_is_init_finished(session_.get()) == 1;
}

std::string tls_stream::identity() const {
  return common_name_of(SSL_get0_peer_certificate(session_.get()));
}

size_t tls_stream::read(std::span<char> room) {
  size_t count = 0;
  settle(SSL_read_ex(session_.get(), room.data(), room.size(), &count));
  return count;
}

// It cannot fail unless a read has, which ends the connection.
void tls_stream::write(std::span<const char> head, std::span<const char> body) {
  records_ += 2 + (head.size() + body.size()) / SSL3_RT_MAX_PLAIN_LENGTH;
  if (records_ > records_per_key_ &&
      SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1)
    records_ = 0;
  size_t count = 0;
  for (const auto part : {head, body})
    if (!part.empty())
      SSL_write_ex(session_.get(), part.data(), part.size(), &count);
  below_.write(staged_, {});
  staged_.clear();
}

} // namespace starling::wire
