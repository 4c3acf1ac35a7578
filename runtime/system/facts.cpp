#include <map>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/system/facts.hpp>

namespace starling {
namespace {

using fact_index = std::map<std::string_view, std::string_view>;

fact_index index_of(const std::vector<fact>& facts) {
  fact_index index;
  for (const auto& [name, value] : facts)
    index.emplace(name, value);
  return index;
}

std::string_view value_in(const fact_index& index, std::string_view name) {
  const auto found = index.find(name);
  return found == index.end() ? "not set" : found->second;
}

} // namespace

std::optional<std::string> first_difference(const std::vector<fact>& ours, std::string_view here,
                                            const std::vector<fact>& theirs,
                                            std::string_view there) {
  const auto our_index = index_of(ours);
  const auto their_index = index_of(theirs);
  for (const auto* side : {&ours, &theirs})
    for (const auto& [name, value] : *side)
      if (value_in(our_index, name) != value_in(their_index, name))
        return fmt::format("{} is {} {} but {} {}", config::printable(name),
                           config::printable(value_in(our_index, name)), here,
                           config::printable(value_in(their_index, name)), there);
  return std::nullopt;
}

} // namespace starling
