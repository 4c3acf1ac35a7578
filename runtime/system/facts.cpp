#include <map>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/system/facts.hpp>

namespace starling {
namespace {

using fact_index = std::map<std::string_view, std::string_view>;

fact_index index_of(const std::vector<fact>& facts) {
  fact_index index;
  for (const auto& item : facts)
    index.emplace(item.name, item.value);
  return index;
}

std::string_view value_in(const fact_index& index, std::string_view name) {
  const auto found = index.find(name);
  return found == index.end() ? "not set" : found->second;
}

} // namespace

const fact* first_disputed(const std::vector<fact>& ours, const std::vector<fact>& theirs) {
  const auto our_index = index_of(ours);
  const auto their_index = index_of(theirs);
  for (const auto* side : {&ours, &theirs})
    for (const auto& item : *side)
      if (value_in(our_index, item.name) != value_in(their_index, item.name))
        return &item;
  return nullptr;
}

std::optional<std::string> first_difference(const std::vector<fact>& ours, std::string_view here,
                                            const std::vector<fact>& theirs,
                                            std::string_view there) {
  const auto* disputed = first_disputed(ours, theirs);
  if (disputed == nullptr)
    return std::nullopt;
  return fmt::format("{} is {} {} but {} {}", config::printable(disputed->name),
                     config::printable(value_in(index_of(ours), disputed->name)), here,
                     config::printable(value_in(index_of(theirs), disputed->name)), there);
}

} // namespace starling
