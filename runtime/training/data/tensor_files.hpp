#pragma once

#include <starling/runtime/node/workload/dataset.hpp>

namespace starling {

/// The training set in a safetensors file with the tensors x and y. A y of integers holds classes,
/// and any other the values to predict. Both throw `std::runtime_error`.
dataset read_training_file(const std::filesystem::path& path);

/// Adds a test set, which must be of the same form.
void read_test_file(const std::filesystem::path& path, dataset& data);

} // namespace starling
