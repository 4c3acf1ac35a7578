#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <vector>

#include <starling/kernels/element_type.hpp>

namespace starling {

/// In a model's metadata: a digest of the frozen tensors that it was trained with, and lacks.
constexpr auto frozen_key = "starling_frozen";

/// A safetensors file from anywhere. Failures throw `std::runtime_error`, worded to follow its
/// name.
class safetensors_reader {
public:
  struct entry {
    std::string code;                   ///< Of its type, fit to print.
    const element_type* type = nullptr; ///< Null for one that Starling does not have.
    std::vector<int64_t> shape;
    uint64_t begin = 0; ///< In the file.
    size_t size = 0;    ///< Only if it has a `type`.
    size_t size_bytes = 0;
  };

  /// Checks that every tensor lies within the file, so that its size can be trusted.
  explicit safetensors_reader(const std::filesystem::path& path);

  /// Null if there is none.
  const entry* find(const std::string& name) const;
  const std::map<std::string, entry>& entries() const { return entries_; }
  /// Empty if it has no `frozen_key`.
  const std::string& frozen_digest() const { return frozen_digest_; }
  /// Fit to print.
  std::vector<std::string> names() const;

  /// As float32 or as int64, by whether its type is real.
  void read(const entry& item, char* to);
  void read_raw(const entry& item, char* to);

private:
  std::ifstream in_;
  std::map<std::string, entry> entries_;
  std::string frozen_digest_;
};

} // namespace starling
