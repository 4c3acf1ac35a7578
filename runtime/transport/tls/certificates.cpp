#include <fcntl.h>

#include <fmt/format.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <starling/runtime/system/file_descriptor.hpp>
#include <starling/runtime/transport/tls/certificates.hpp>
#include <starling/runtime/transport/tls/openssl.hpp>

namespace starling::wire {
namespace {

namespace fs = std::filesystem;

constexpr int authority_days = 3650;

template <class T>
owned<T> read_pem(const fs::path& file, T* (*read)(BIO*, T**, pem_password_cb*, void*),
                  void (*release)(T*)) {
  const owned<BIO> in(BIO_new_file(file.c_str(), "r"), BIO_free_all);
  owned<T> found(in ? read(in.get(), nullptr, no_passphrase, nullptr) : nullptr, release);
  if (!found)
    throw std::runtime_error(fmt::format("{}: cannot read it ({}); it must be PEM, unencrypted",
                                         file.string(), openssl_reason()));
  return found;
}

template <class Writer>
void write_new_pem(const fs::path& file, Writer write) {
  const file_descriptor out(open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (out.is_open() &&
      write(owned<BIO>(BIO_new_fd(out.get(), BIO_NOCLOSE), BIO_free_all).get()) == 1 &&
      fsync(out.get()) == 0)
    return;
  const auto cause = std::generic_category().message(errno);
  if (out.is_open())
    remove(file);
  throw std::runtime_error(fmt::format("{}: cannot write it: {}", file.string(), cause));
}

owned<EVP_PKEY> key_in(const fs::path& file) {
  if (exists(file))
    return read_pem(file, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  owned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  write_new_pem(file, [&](BIO* out) {
    return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  });
  return key;
}

void expect_success(bool has_worked, const std::string& name) {
  if (!has_worked)
    throw std::runtime_error(
        fmt::format("cannot make a certificate for {}: {}", name, openssl_reason()));
}

owned<X509> draft(const std::string& name, EVP_PKEY* key, int days) {
  owned<X509> made(X509_new(), X509_free);
  const owned<BIGNUM> serial(BN_new(), BN_free);
  expect_success(
      X509_set_version(made.get(), X509_VERSION_3) == 1 &&
          BN_rand(serial.get(), 127, BN_RAND_TOP_ANY, BN_RAND_BOTTOM_ANY) == 1 &&
          BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(made.get())) != nullptr &&
          // A day early, for machines whose clocks are behind.
          X509_time_adj_ex(X509_getm_notBefore(made.get()), -1, 0, nullptr) != nullptr &&
          X509_time_adj_ex(X509_getm_notAfter(made.get()), days, 0, nullptr) != nullptr &&
          X509_NAME_add_entry_by_NID(
              X509_get_subject_name(made.get()), NID_commonName, MBSTRING_UTF8,
              reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
          X509_set_pubkey(made.get(), key) == 1,
      name);
  return made;
}

void sign(X509* made, X509* issuer, EVP_PKEY* issuer_key,
          std::vector<std::pair<int, const char*>> extensions, const fs::path& file) {
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  expect_success(X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1, file);
  extensions.insert(extensions.end(), {{NID_subject_key_identifier, "hash"},
                                       {NID_authority_key_identifier, "keyid,issuer"}});
  for (const auto& [id, text] : extensions) {
    const owned<X509_EXTENSION> next(X509V3_EXT_conf_nid(nullptr, &context, id, text),
                                     X509_EXTENSION_free);
    expect_success(next && X509_add_ext(made, next.get(), -1) == 1, file);
  }
  expect_success(X509_sign(made, issuer_key, nullptr) > 0, file);
  write_new_pem(file, [&](BIO* out) { return PEM_write_bio_X509(out, made); });
}

} // namespace

void make_authority(const credential_files& files) {
  const auto key = key_in(files.key);
  const auto made = draft("Starling authority", key.get(), authority_days);
  sign(made.get(), made.get(), key.get(),
       {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
        {NID_key_usage, "critical,keyCertSign"}},
       files.certificate);
}

void issue_certificate(const credential_files& authority, const credential_files& files,
                       const std::string& name, int days) {
  const auto issuer = read_pem(authority.certificate, PEM_read_bio_X509, X509_free);
  const auto issuer_key = read_pem(authority.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (X509_check_private_key(issuer.get(), issuer_key.get()) != 1)
    throw std::runtime_error(fmt::format("{} is not the key of {}; put the right one there",
                                         authority.key.string(), authority.certificate.string()));
  const auto made = draft(name, key_in(files.key).get(), days);
  sign(made.get(), issuer.get(), issuer_key.get(),
       {{NID_basic_constraints, "critical,CA:FALSE"},
        {NID_key_usage, "critical,digitalSignature"},
        {NID_ext_key_usage, "serverAuth,clientAuth"}},
       files.certificate);
}

} // namespace starling::wire
