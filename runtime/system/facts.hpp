#pragma once

#include <optional>
#include <string>
#include <vector>

namespace starling {

/// Something that the nodes of a run must agree on: a setting, the data, or a tensor of the model.
struct fact {
  std::string name;
  std::string value;
};

/// Such as "run.seed is 1 here but 2 there", with those two words given.
std::optional<std::string> first_difference(const std::vector<fact>& ours, std::string_view here,
                                            const std::vector<fact>& theirs,
                                            std::string_view there);

} // namespace starling
