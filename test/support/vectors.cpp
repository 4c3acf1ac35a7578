#include <filesystem>
#include <fstream>

#include <starling/test/support/catch.hpp>
#include <starling/test/support/vectors.hpp>

namespace starling::test {

nlohmann::json load_cases(const std::string& file) {
  const char* folder = std::getenv("STARLING_VECTORS"); // NOLINT(concurrency-mt-unsafe)
  std::ifstream in(std::filesystem::path(folder != nullptr ? folder : STARLING_DEFAULT_VECTORS) /
                   file);
  if (!in) {
    announce_skip(file + " is not in $STARLING_VECTORS");
    return nlohmann::json::array();
  }
  auto cases = nlohmann::json::parse(in).at("cases");
  REQUIRE(!cases.empty());
  return cases;
}

std::vector<float> floats_of(const nlohmann::json& list) {
  std::vector<float> values;
  for (const auto& item : list)
    values.push_back(item.is_string() ? std::stof(item.get<std::string>()) : item.get<float>());
  return values;
}

} // namespace starling::test
