// What libFuzzer calls. It is compiled once for each STARLING_FUZZ_TARGET.

#include <cstdint>
#include <cstdlib>
#include <fstream>

#include <starling/test/fuzz/target.hpp>

/// `--seeds FOLDER` writes the seeds there, in place of fuzzing.
// NOLINTNEXTLINE(readability-non-const-parameter): the signature is libFuzzer's.
extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  if (*count != 3 || std::string_view((*words)[1]) != "--seeds")
    return 0;
  const std::string prefix = std::string((*words)[2]) + "/seed-";
  bool is_written = true;
  for (int number = 0; const auto& seed : starling::fuzz::STARLING_FUZZ_TARGET.seeds())
    if (!(std::ofstream(prefix + std::to_string(number++), std::ios::binary) << seed).flush())
      is_written = false;
  std::exit(is_written ? EXIT_SUCCESS : EXIT_FAILURE); // NOLINT(concurrency-mt-unsafe)
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  starling::fuzz::STARLING_FUZZ_TARGET.run({reinterpret_cast<const char*>(bytes), size});
  return 0;
}
