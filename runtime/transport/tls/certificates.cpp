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

/// Its subject is `name`, after any names that it is `under`.
owned<X509> draft(const std::string& name, EVP_PKEY* key, int days,
                  const X509_NAME* under = nullptr) {
  owned<X509> made(X509_new(), X509_free);
  const owned<BIGNUM> serial(BN_new(), BN_free);
  expect_success(
      X509_set_version(made.get(), X509_VERSION_3) == 1 &&
          BN_rand(serial.get(), 127, BN_RAND_TOP_ANY, BN_RAND_BOTTOM_ANY) == 1 &&
          BN_to_ASN1_INTEGER(serial.get(), X509_get_serialNumber(made.get())) != nullptr &&
          // A day early, for machines whose clocks are behind.
          X509_time_adj_ex(X509_getm_notBefore(made.get()), -1, 0, nullptr) != nullptr &&
          X509_time_adj_ex(X509_getm_notAfter(made.get()), days, 0, nullptr) != nullptr &&
          (under == nullptr || X509_set_subject_name(made.get(), under) == 1) &&
          X509_NAME_add_entry_by_NID(
              X509_get_subject_name(made.get()), NID_commonName, MBSTRING_UTF8,
              reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1, 0) == 1 &&
          X509_set_pubkey(made.get(), key) == 1,
      name);
  return made;
}

void sign(X509* made, X509* issuer, EVP_PKEY* issuer_key,
          std::vector<std::pair<int, const char*>> extensions, const std::string& name) {
  X509V3_CTX context{};
  X509V3_set_ctx(&context, issuer, made, nullptr, nullptr, 0);
  const owned<CONF> no_sections(NCONF_new(nullptr), NCONF_free); // A proxy's extension wants one.
  X509V3_set_nconf(&context, no_sections.get());
  expect_success(X509_set_issuer_name(made, X509_get_subject_name(issuer)) == 1, name);
  extensions.insert(extensions.end(), {{NID_subject_key_identifier, "hash"},
                                       {NID_authority_key_identifier, "keyid,issuer"}});
  for (const auto& [id, text] : extensions) {
    const owned<X509_EXTENSION> next(X509V3_EXT_nconf_nid(no_sections.get(), &context, id, text),
                                     X509_EXTENSION_free);
    expect_success(next && X509_add_ext(made, next.get(), -1) == 1, name);
  }
  expect_success(X509_sign(made, issuer_key, nullptr) > 0, name);
}

void write_certificate(const fs::path& file, X509* made) {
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
  write_certificate(files.certificate, made.get());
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
  write_certificate(files.certificate, made.get());
}

std::string public_key_in(const fs::path& file) {
  return text_from([&](BIO* out) { PEM_write_bio_PUBKEY(out, key_in(file).get()); });
}

std::string fingerprint_of(const fs::path& certificate) {
  return fingerprint_of(read_pem(certificate, PEM_read_bio_X509, X509_free).get());
}

std::string certificates_in(const fs::path& file) {
  const owned<BIO> in(BIO_new_file(file.c_str(), "r"), BIO_free_all);
  return text_from([&](BIO* out) {
    while (const owned<X509> next{PEM_read_bio_X509(in.get(), nullptr, no_passphrase, nullptr),
                                  X509_free})
      PEM_write_bio_X509(out, next.get());
    ERR_clear_error();
  });
}

std::string sponsored_certificate(const credential_files& sponsor, const std::string& name,
                                  const std::string& public_key) {
  const owned<BIO> in(BIO_new_mem_buf(public_key.data(), static_cast<int>(public_key.size())),
                      BIO_free_all);
  const owned<EVP_PKEY> key(PEM_read_bio_PUBKEY(in.get(), nullptr, no_passphrase, nullptr),
                            EVP_PKEY_free);
  expect_success(key != nullptr, name);
  const auto issuer = read_pem(sponsor.certificate, PEM_read_bio_X509, X509_free);
  const auto made = draft(name, key.get(), 0, X509_get_subject_name(issuer.get()));
  expect_success(X509_set1_notAfter(made.get(), X509_get0_notAfter(issuer.get())) == 1, name);
  sign(made.get(), issuer.get(),
       read_pem(sponsor.key, PEM_read_bio_PrivateKey, EVP_PKEY_free).get(),
       {{NID_proxyCertInfo, "critical,language:id-ppl-independent,pathlen:0"},
        {NID_key_usage, "critical,digitalSignature"},
        {NID_ext_key_usage, "serverAuth,clientAuth"}},
       name);
  return text_from([&](BIO* out) { PEM_write_bio_X509(out, made.get()); }) +
         certificates_in(sponsor.certificate);
}

} // namespace starling::wire
