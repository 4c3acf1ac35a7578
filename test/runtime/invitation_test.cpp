#include <deque>
#include <fstream>

#include <starling/config/error.hpp>
#include <starling/runtime/storage/folder/admissions_file.hpp>
#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/tls/identity.hpp>
#include <starling/runtime/transport/tls/tls.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/scratch_folder.hpp>

namespace starling::test::invitation_tests {
namespace {

namespace fs = std::filesystem;
using wire::credential_files;

wire::token example_token() {
  return {wire::random_bytes(16),
          wire::random_bytes(32),
          1'800'000'000,
          {{"hub-0", {"hub.example.org", 7400}}, {"hub-1", {"::1", 7401}}}};
}

/// One end of a pair that is joined in memory.
struct pipe_end : wire::byte_stream {
  size_t read(std::span<char> room) override {
    const size_t count = std::min(room.size(), arrived.size());
    std::copy_n(arrived.begin(), count, room.begin());
    arrived.erase(arrived.begin(), arrived.begin() + static_cast<ptrdiff_t>(count));
    return count;
  }

  void write(std::span<const char> head, std::span<const char> body) override {
    for (const auto part : {head, body})
      other->arrived.insert(other->arrived.end(), part.begin(), part.end());
  }

  pipe_end* other = nullptr;
  std::deque<char> arrived;
};

struct session {
  session(const wire::tls_context& dials, const wire::tls_context& listens,
          size_t records_per_key = wire::tls_stream::usual_records_per_key)
      : caller(dials, near, true, records_per_key), server(listens, far, false) {
    near.other = &far;
    far.other = &near;
    for (int turn = 0; turn < 3; ++turn) {
      caller.shake_hands();
      server.shake_hands();
    }
  }

  pipe_end near;
  pipe_end far;
  wire::tls_stream caller;
  wire::tls_stream server;
};

struct authority {
  authority() { wire::make_authority(files("ca")); }

  credential_files files(const std::string& stem) const {
    return credential_files::in(folder.path, stem);
  }

  credential_files issue(const std::string& name, const std::string& stem = {}) const {
    const auto own = files(stem.empty() ? name : stem);
    wire::issue_certificate(files("ca"), own, name, 1);
    return own;
  }

  credential_files sponsor(const credential_files& by, const std::string& name) const {
    const auto own = files(name);
    std::ofstream(own.certificate)
        << wire::sponsored_certificate(by, name, wire::public_key_in(own.key));
    return own;
  }

  fs::path certificate() const { return files("ca").certificate; }

  scratch_folder folder;
};

} // namespace

TEST_CASE("a token reads the same however it was pasted") {
  const auto made = example_token();
  const auto text = made.encode();
  for (const auto& pasted : {text, "\xEF\xBB\xBF" + text + "\r\n", " \"" + text + "\" ",
                             text.substr(0, 76) + "\n  " + text.substr(76)}) {
    const auto read = wire::token::decode(pasted);
    CHECK(std::tie(read.secret, read.fingerprint, read.expires) ==
          std::tie(made.secret, made.fingerprint, made.expires));
    CHECK(to_string(read.admitters.at(1).where) == "[::1]:7401");
  }
}

TEST_CASE("a token that is cut short or mistyped is refused, and is not shown") {
  const auto text = example_token().encode();
  for (size_t place = 0; place + 1 < text.size(); ++place) {
    auto mistyped = text;
    mistyped[place] = mistyped[place] == 'A' ? 'B' : 'A';
    for (const auto& damaged : {mistyped, text.substr(0, place)}) {
      REQUIRE_THROWS_AS(wire::token::decode(damaged), config::error);
      REQUIRE_THROWS_WITH(wire::token::decode(damaged), !Catch::Contains(text.substr(10, 8)));
    }
  }
}

TEST_CASE("a stranger trusts only the authority that has its token's fingerprint") {
  const authority ours;
  const wire::tls_context hub(ours.certificate(), ours.issue("hub"), true);
  const wire::tls_context stranger(wire::fingerprint_of(ours.certificate()));
  const session met(stranger, hub);
  CHECK(met.caller.identity() == "hub");
  CHECK(met.server.identity().empty());
  const wire::tls_context misled(wire::fingerprint_of(authority().certificate()));
  CHECK_THROWS_AS(session(misled, hub), wire::foreign_authority);
  const wire::tls_context closed(ours.certificate(), ours.files("hub"));
  CHECK_THROWS_AS(session(stranger, closed), wire::refusal);
}

TEST_CASE("a sponsored certificate names its sponsor, and can sponsor nobody") {
  const authority ours;
  const wire::tls_context hub(ours.certificate(), ours.issue("hub"), true);
  fs::remove(ours.files("ca").key);
  const auto newcomer = ours.sponsor(ours.files("hub"), "spot-3@00ff");
  const wire::tls_context joined(ours.certificate(), newcomer);
  const auto seen = session(joined, hub).server.identity();
  CHECK(seen == "hub/spot-3@00ff");
  CHECK(wire::sponsored_identity::parse(seen).value().node == "spot-3");
  CHECK(wire::objection_to_identity(seen, "hub"));
  const wire::tls_context forged(ours.certificate(), ours.sponsor(newcomer, "spot-4@00ff"));
  CHECK_THROWS_AS(session(forged, hub), wire::refusal);
}

TEST_CASE("a certificate that is replaced on disk is used at once, unless it is broken") {
  const authority ours;
  const wire::tls_context hub(ours.certificate(), ours.issue("hub"));
  const auto own = ours.issue("before", "own");
  const wire::tls_context edge(ours.certificate(), own);
  CHECK(session(edge, hub).server.identity() == "before");
  fs::remove(own.certificate);
  CHECK(session(edge, hub).server.identity() == "before");
  ours.issue("after", "own");
  CHECK(session(edge, hub).server.identity() == "after");
}

TEST_CASE("a long connection changes its key, and loses no byte") {
  const authority ours;
  const wire::tls_context hub(ours.certificate(), ours.issue("hub"));
  const auto bytes_for_100_writes = [&](size_t records_per_key) {
    session met(hub, hub, records_per_key);
    for (char next = 0; next < 100; ++next)
      met.caller.write({&next, 1}, {});
    const size_t sent = met.far.arrived.size();
    for (char next = 0, got = -1; next < 100; ++next) {
      REQUIRE(met.server.read({&got, 1}) == 1);
      REQUIRE(got == next);
    }
    return sent;
  };
  // A write counts as two records, and a KeyUpdate takes 27 bytes.
  CHECK(bytes_for_100_writes(19) == bytes_for_100_writes(1000) + size_t{10} * 27);
}

TEST_CASE("the admissions come back whole from their file, and a damaged one names the remedy") {
  stored_admissions saved{.outline = "hub", .rolls = {{1, {{2, 3}, {{{1, 0}, {4}}}}}}};
  saved.admitted = {{UINT64_MAX}, 5, {{"ab", "spot", 9, 3, 2, 0, 1, true}}, {{"spot", 2}}, {"a"}};
  const scratch_folder folder;
  const auto file = folder.path / "admissions.json";
  CHECK(read_admissions(file) == stored_admissions{});
  std::ofstream(file) << "\xEF\xBB\xBF" << saved.to_json();
  CHECK(read_admissions(file) == saved);
  std::ofstream(file) << saved.to_json().substr(0, 40);
  CHECK_THROWS_WITH(read_admissions(file), Catch::Contains("restore it"));
}

} // namespace starling::test::invitation_tests
