#include <cstdlib>
#include <iostream>

#include <cxxabi.h>

#include <starling/test/gpu_mock/fault.hpp>

namespace starling::test::gpu_mock {
namespace {

const char* blamed_kernel = nullptr;

} // namespace

void fault(const std::string& mistake) {
  std::cerr << "mock GPU: " << mistake << '\n';
  if (blamed_kernel != nullptr) {
    const char* plain = abi::__cxa_demangle(blamed_kernel, nullptr, nullptr, nullptr);
    std::cerr << "  in " << (plain != nullptr ? plain : blamed_kernel) << '\n';
  }
  std::abort();
}

void blame(const char* kernel_name) {
  blamed_kernel = kernel_name;
}

} // namespace starling::test::gpu_mock
