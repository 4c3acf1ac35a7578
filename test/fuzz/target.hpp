#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace starling::fuzz {

struct target {
  /// Catches only what its parsers are documented to throw, and checks what they accept.
  void (*run)(std::string_view input);
  /// Sound inputs, from the real encoders where Starling has them.
  std::vector<std::string> (*seeds)();
};

extern const target checkpoints;
extern const target frames;
extern const target idx;
extern const target invitations;
extern const target messages;
extern const target safetensors;
extern const target sparse;

} // namespace starling::fuzz
