#pragma once

#include <stdexcept>
#include <string>

namespace starling::kernels::cuda {

/// What the CUDA back end throws.
class failure : public std::runtime_error {
public:
  failure(const std::string& action, const std::string& cause)
      : std::runtime_error("CUDA could not " + action + ": " + cause),
        cause_length_(cause.size()) {}

  /// The message without the action that failed.
  std::string cause() const {
    const std::string message = what();
    return message.substr(message.size() - cause_length_);
  }

private:
  size_t cause_length_;
};

} // namespace starling::kernels::cuda
