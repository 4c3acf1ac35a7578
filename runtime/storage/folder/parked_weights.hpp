#pragma once

#include <filesystem>
#include <functional>

#include <starling/kernels/weights.hpp>

namespace starling {

/// Keeps weights that are seldom needed out of memory, in a file without a name on the disk that
/// has `folder`, or will have it. Small ones stay in memory, as do any that the disk has no room
/// for. The result fetches them, from any thread, and may throw `std::system_error`.
std::function<weights()> park(weights values, std::filesystem::path folder);

} // namespace starling
