#pragma once

#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace starling::test {

/// The cases of a file of reference vectors, from the folder $STARLING_VECTORS. If the file is not
/// there, the test is shown as skipped and there are none.
nlohmann::json load_cases(const std::string& file);

/// Non-finite numbers are written as strings.
std::vector<float> floats_of(const nlohmann::json& list);

} // namespace starling::test
