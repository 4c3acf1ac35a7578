// The folder in which a machine keeps its identity in an open run: its key, its certificate, the
// run's settings, and member.json.

#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <starling/config/address.hpp>

namespace starling {

struct host_options;

/// `starling join` gives its command the folder in this variable.
constexpr auto membership_variable = "STARLING_MEMBER";

/// What member.json holds.
struct membership {
  std::string node;
  std::map<std::string, config::address> addresses; ///< Of the nodes that listen, by name.
  std::vector<std::string> admitters;               ///< The nodes that its token named.
  // These three are from the last `starling join`.
  std::filesystem::path out;
  std::vector<std::string> assignments;
  bool is_quiet = false;

  /// Nothing if the folder has none. Throws `config::error`.
  static std::optional<membership> read(const std::filesystem::path& folder);

  void write(const std::filesystem::path& folder) const;
};

inline std::filesystem::path settings_in(const std::filesystem::path& folder) {
  return folder / "settings.toml";
}

/// Has `options` run the node whose identity is in that folder. Throws `config::error`.
void act_as_member(host_options& options, const std::filesystem::path& folder);

/// The same, if `starling join` has started this application.
void defer_to_join(host_options& options);

} // namespace starling
