#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace starling::wire {

/// Raised with any change to the frames or the messages.
constexpr uint32_t protocol_version = 5;

/// Something that the nodes of a run must agree on: a setting, the data, or a tensor of the model.
struct fact {
  std::string name;
  std::string value;
};

/// Whether a fact of this name, or a text that begins with one, is about the model.
bool is_about_model(std::string_view name);

/// Tells a run from every other, and stays when it is resumed. Files from before there were ids
/// are of run 0.
using run_id = uint64_t;

/// As 16 hexadecimal digits.
std::string to_hex(run_id id);
std::optional<run_id> parse_run_id(std::string_view text);

/// Which run a hub is part of: see run_identity.hpp.
struct run_claim {
  run_id id = 0;
  bool is_settled = false;
  bool is_binding = false; ///< It refuses a hub that has settled on another id.

  bool operator==(const run_claim&) const = default;
};

/// What each end of a connection says first. A hub repeats it, without the facts, when its claim
/// changes.
struct hello {
  uint32_t version = protocol_version;
  std::string node;
  uint64_t instance = 0; ///< Tells a process that dials again from another one with its name.
  std::vector<fact> facts;
  run_claim run;
};

std::vector<char> encode_hello(const hello& greeting);

/// Of a hello in another version of the protocol, only that is read. Throws `protocol_error`.
hello decode_hello(std::span<const char> bytes);

/// Such as "run.seed is 1 here but 2 there", with those two words given.
std::optional<std::string> first_difference(const std::vector<fact>& ours, std::string_view here,
                                            const std::vector<fact>& theirs,
                                            std::string_view there);

/// Why the two cannot train together, if so: the first thing that they differ in.
std::optional<std::string> first_difference(const hello& ours, const hello& theirs);

} // namespace starling::wire
