#include <map>
#include <set>
#include <vector>

#include <fmt/format.h>

#include <starling/config/settings.hpp>

namespace starling::config {
namespace {

/// "[run]" for "run", "[[node]]" for "node.3", and "[node.simulation]" for "node.3.simulation".
std::string header_of(std::string table) {
  const size_t index = table.find_first_of("0123456789");
  if (index == table.npos)
    return fmt::format("[{}]", table);
  const size_t rest = table.find('.', index);
  table.erase(index - 1, rest == table.npos ? rest : rest - index + 1);
  return rest == table.npos ? fmt::format("[[{}]]", table) : fmt::format("[{}]", table);
}

} // namespace

std::string to_cluster_file(std::span<const setting> settings) {
  std::vector<std::string> tables;
  std::map<std::string, std::string> bodies;
  std::set<std::string_view> written; // An extension may share a key with its table.
  for (const auto& next : settings) {
    if (!written.insert(next.path).second)
      continue;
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
