#pragma once

#include <stdexcept>
#include <string>

namespace starling::kernels::cuda {

/// What the CUDA back end throws.
class failure : public std::runtime_error {
public:
  failure(const std::string& action, const std::string& cause, const std::string& remedy = "")
      : std::runtime_error("CUDA could not " + action + ": " + cause +
                           (remedy.empty() ? "" : "; " + remedy)),
        cause_(cause) {}

  const char* cause() const { return cause_.what(); }

private:
  std::runtime_error cause_; ///< Unlike a string, it is copied without throwing.
};

constexpr auto out_of_memory = "the GPU is out of memory";

} // namespace starling::kernels::cuda
