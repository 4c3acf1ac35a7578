#pragma once

#include <string>

namespace starling::test::gpu_mock {

/// Stops the process at a mistake that a real GPU would report late, or not at all.
[[noreturn]] void fault(const std::string& mistake);

/// Names the kernel that is running, for the message of a fault. Null means none.
void blame(const char* kernel_name);

} // namespace starling::test::gpu_mock
