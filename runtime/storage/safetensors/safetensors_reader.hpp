#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include <starling/kernels/element_type.hpp>

namespace starling {

/// The metadata key under which a saved model has a digest of the frozen tensors that it omits.
constexpr auto frozen_key = "starling_frozen";

/// The file is cut off, or its header is malformed.
class damaged_safetensors : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// Reads a safetensors file, which need not be trusted. Failures throw `std::runtime_error`, with a
/// message that is worded to follow the file's name.
class safetensors_reader {
public:
  struct entry {
    std::string code;                   ///< The type as the file spells it, made safe to print.
    const element_type* type = nullptr; ///< Null for a type that Starling does not have.
    std::vector<int64_t> shape;
    uint64_t begin = 0; ///< The offset of the values in the file.
    size_t size = 0;    ///< The number of values, if `type` is known.
    size_t size_bytes = 0;
  };

  /// Checks that every tensor lies within the file, so that its size can be trusted.
  explicit safetensors_reader(const std::filesystem::path& path);
  explicit safetensors_reader(std::unique_ptr<std::istream> file);

  /// Null if the file has no such tensor.
  const entry* find(const std::string& name) const;
  const std::map<std::string, entry>& entries() const { return entries_; }
  /// Nothing if the key is absent. Throws if its value is not a string.
  std::optional<std::string> metadata(const std::string& key) const;
  /// The value of `frozen_key`, or an empty string.
  const std::string& frozen_digest() const { return frozen_digest_; }
  /// The tensors' names, made safe to print.
  std::vector<std::string> names() const;

  /// Converts real types to float32, and other types to int64.
  void read(const entry& item, char* to);
  void read_raw(const entry& item, char* to);

private:
  std::unique_ptr<std::istream> in_;
  std::map<std::string, entry> entries_;
  std::map<std::string, std::optional<std::string>> metadata_;
  std::string frozen_digest_;
};

} // namespace starling
