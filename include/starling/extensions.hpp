#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Rules, attacks and codecs of your own. Once one is registered, a cluster file that this process
// reads may name it, so register it in each process that does. Its functions may be called from
// several threads at once, and get their values in host memory.

namespace starling {

/// Numbers that the file may give beside the name. They are registered with their defaults.
using extension_keys = std::map<std::string, double>;

/// Vectors of one length, one after another.
struct row_matrix {
  std::span<const float> values;
  size_t rows = 0;
  size_t length = 0;

  std::span<const float> operator[](size_t row) const {
    return values.subspan(row * length, length);
  }
};

// NOLINTBEGIN(readability-redundant-member-init): or -Wextra warns whoever leaves a member out.

/// For aggregation.rule.
struct custom_rule {
  struct input {
    row_matrix gradients; ///< By sender. All are finite.
    int faulty = 0;       ///< At most so many are lies.
    uint64_t seed = 0;    ///< For a rule that draws: it differs each round, and replays.
    extension_keys keys;
  };

  std::string name;
  std::function<std::vector<float>(const input&)> aggregate;
  extension_keys keys{};
  /// It needs at least rows_per_liar x faulty + rows_beyond gradients. Both are 1 or more.
  int rows_per_liar = 2;
  int rows_beyond = 1;
};

/// For staleness.rule.
struct custom_staleness_rule {
  struct input {
    int64_t staleness = 0;
    int live_workers = 0;
    extension_keys keys;
  };

  std::string name;
  /// The gradient's weight, from 0 up, or nothing to reject it.
  std::function<std::optional<double>(const input&)> weigh;
  extension_keys keys{};
};

/// For a fault's `attack`.
struct custom_attack {
  struct input {
    std::span<const float> own; ///< What the attacker would honestly send.
    row_matrix honest;          ///< What it knows of the others': a row or more, if `needs_honest`.
    int faulty = 0;
    uint64_t seed = 0;
    extension_keys keys;
  };

  std::string name;
  std::function<std::vector<float>(const input&)> forge;
  extension_keys keys{};
  bool needs_honest = true; ///< If not, servers can use it too.
};

/// For compression.kind. Error feedback is added for it.
struct custom_codec {
  std::string name;
  /// The most bytes that so many values can take. Anything longer is refused unread.
  std::function<size_t(size_t size, const extension_keys&)> bytes_max;
  /// The values are finite.
  std::function<std::vector<uint8_t>(std::span<const float> values, const extension_keys&)> encode;
  /// The bytes come from the network, and may be any. `values` start as zeros. Returns false if the
  /// bytes are malformed.
  std::function<bool(std::span<const uint8_t> bytes, std::span<float> values,
                     const extension_keys&)>
      decode;
  extension_keys keys{};
};

// NOLINTEND(readability-redundant-member-init)

// Each replaces an earlier one of its name. They throw `setup_error` for a built-in name, or unless
// the name and the keys are made of lower-case letters, digits and underscores.
void register_rule(custom_rule rule);
void register_staleness_rule(custom_staleness_rule rule);
void register_attack(custom_attack attack);
void register_codec(custom_codec codec);

} // namespace starling
