#pragma once

#include <starling/runtime/node/workload/dataset.hpp>

namespace starling {

/// Fashion-MNIST, a folder of IDX files, or a made-up regression. Throws `std::runtime_error` for
/// files that are missing or damaged.
dataset load_dataset(const config::data_table& settings, uint64_t seed);

} // namespace starling
