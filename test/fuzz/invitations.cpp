// What open runs have added: a token, an introduction, the file of admissions, a certificate's
// name, and a replica's place in the data. The first byte picks one.

#include <algorithm>

#include <starling/actors/server/data_cursor.hpp>
#include <starling/config/error.hpp>
#include <starling/runtime/storage/folder/admissions_file.hpp>
#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/runtime/transport/routes/introduction.hpp>
#include <starling/runtime/transport/tls/identity.hpp>
#include <starling/test/fuzz/inputs.hpp>

namespace starling::fuzz {
namespace {

void read_token(std::string_view text) {
  try {
    const auto read = wire::token::decode(text);
    invariant(wire::token::decode(read.encode()).secret == read.secret, "it survives a round trip");
  } catch (const config::error&) {
    return;
  }
}

void read_introduction(std::string_view bytes) {
  try {
    invariant(wire::introduction::decode(bytes).encode().size() <= bytes.size(),
              "it is no larger than its bytes");
  } catch (const wire::protocol_error&) {
    return;
  }
}

void read_admissions_text(std::string_view text) {
  try {
    const auto read = stored_admissions::from_json(std::string(text));
    invariant(stored_admissions::from_json(read.to_json()) == read, "it survives a round trip");
  } catch (const std::runtime_error&) {
    return;
  }
}

void read_place(std::string_view bytes) {
  std::vector<int16_t> small(bytes.size() / sizeof(int16_t));
  std::copy_n(bytes.begin(), small.size() * sizeof(int16_t), reinterpret_cast<char*>(small.data()));
  small.resize(std::min<size_t>(small.size(), 15));
  if (const auto place =
          data_cursor::mark::unpack(std::vector<int64_t>(small.begin(), small.end())))
    invariant(data_cursor::mark::unpack(place->packed()).value().unused == place->unused,
              "it survives a round trip");
}

void run_invitations(std::string_view input) {
  const auto rest = input.substr(input.empty() ? 0 : 1);
  if (input.starts_with('t'))
    read_token(rest);
  // No mutation would get past the checksum, so these bytes get a right one.
  if (input.starts_with('T'))
    read_token(wire::token{.secret = std::string(rest)}.encode());
  if (input.starts_with('i'))
    read_introduction(rest);
  if (input.starts_with('a'))
    read_admissions_text(rest);
  if (input.starts_with('p'))
    read_place(rest);
  if (const auto name =
          input.starts_with('c') ? wire::sponsored_identity::parse(rest) : std::nullopt)
    invariant(name->sponsor + "/" + name->own_name() == rest, "nothing of a name is dropped");
}

std::vector<std::string> invitation_seeds() {
  const wire::token token{std::string(16, 's'), std::string(32, 'f'), 1, {{"hub", {"::1", 7400}}}};
  const auto note = wire::introduction{"a", "b", "host:1", true, "ticket"}.encode();
  stored_admissions saved{.outline = "hub", .rolls = {{1, {{2, 3}, {{{1, 0}, {4}}}}}}};
  saved.admitted = {{7}, 5, {{"ab", "spot", 9, 3, 2, 0, 1, true}}, {{"spot", 2}}, {"a"}};
  return {"t" + token.encode(),
          "T" + std::string(56, 's') + "hub host:7400 ",
          "i" + std::string(note.begin(), note.end()),
          "a" + saved.to_json(),
          std::string("p\x32\0\x14\0\0\0\3\0\6\0", 11),
          "chub/spot-3@00ff"};
}

} // namespace

const target invitations{run_invitations, invitation_seeds};

} // namespace starling::fuzz
