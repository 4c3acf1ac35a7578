#pragma once

#include <filesystem>

#include <starling/runtime/node/workload/dataset.hpp>

namespace starling {

/// Reads images and labels in MNIST's format, plain or gzipped, from four files whose names hold
/// "train" or "t10k" (or "test"), and "images" or "labels". Pixels are standardised by the training
/// set's mean and deviation, rounded to four decimals so that a person can type them.
dataset read_idx_folder(const std::filesystem::path& folder);

} // namespace starling
