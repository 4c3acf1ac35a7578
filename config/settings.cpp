#include <cctype>
#include <map>
#include <vector>

#include <fmt/format.h>

#include <starling/config/settings.hpp>

namespace starling::config {
namespace {

/// "[run]" for "run", and "[[node]]" for "node.3".
std::string header_of(const std::string& table) {
  const size_t dot = table.rfind('.');
  if (dot != table.npos && std::isdigit(static_cast<unsigned char>(table[dot + 1])) != 0)
    return fmt::format("[[{}]]", table.substr(0, dot));
  return fmt::format("[{}]", table);
}

} // namespace

std::string to_cluster_file(std::span<const setting> settings) {
  std::vector<std::string> tables;
  std::map<std::string, std::string> bodies;
  for (const auto& next : settings) {
    const size_t dot = next.path.rfind('.');
    const auto [body, is_new] = bodies.try_emplace(next.path.substr(0, dot));
    if (is_new)
      tables.push_back(body->first);
    body->second += fmt::format("{} = {}\n", next.path.substr(dot + 1), next.text);
  }
  std::string text;
  for (const auto& table : tables)
    text += fmt::format("\n{}\n{}", header_of(table), bodies[table]);
  return text;
}

} // namespace starling::config
