#include <cstdlib>
#include <sstream>
#include <string>

#include <cuda_runtime_api.h>

#include <starling/test/gpu_mock/fault.hpp>
#include <starling/test/gpu_mock/machine.hpp>

namespace starling::test::gpu_mock {
namespace {

std::string setting(const char* name, const std::string& otherwise) {
  const char* given = std::getenv(name); // NOLINT(concurrency-mt-unsafe)
  return given != nullptr ? given : otherwise;
}

gpu_state gpu_described_as(const std::string& word) {
  if (word == "no_memory")
    return {.memory_bytes = 0};
  if (word == "no_image")
    return {.has_kernel_image = false};
  if (word == "wrong_results")
    return {.skips_kernels = true};
  if (word != "ok")
    fault("STARLING_MOCK_GPUS has `" + word + "`; use ok, no_memory, no_image or wrong_results");
  return {};
}

machine from_environment() {
  machine result{.driver_version =
                     std::stoi(setting("STARLING_MOCK_DRIVER", std::to_string(CUDART_VERSION)))};
  std::istringstream words(setting("STARLING_MOCK_GPUS", "ok,ok"));
  for (std::string word; std::getline(words, word, ',');)
    result.gpus.push_back(gpu_described_as(word));
  return result;
}

} // namespace

machine& the_machine() {
  static auto* const only = new machine(from_environment()); // CUDA is called during exit too.
  return *only;
}

} // namespace starling::test::gpu_mock
