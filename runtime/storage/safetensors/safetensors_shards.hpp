#pragma once

#include <list>

#include <starling/runtime/storage/safetensors/safetensors_reader.hpp>

namespace starling {

/// A model in one safetensors file or in several. Failures throw `std::runtime_error`, worded to
/// follow its name.
class safetensors_shards {
public:
  struct stored {
    safetensors_reader* file = nullptr;
    const safetensors_reader::entry* entry = nullptr;
  };

  /// `path` is a safetensors file, an index as Hugging Face writes it, or a folder with
  /// model.safetensors.index.json or model.safetensors.
  explicit safetensors_shards(const std::filesystem::path& path);

  const std::map<std::string, stored>& tensors() const { return tensors_; }
  /// The first of `names` that the model has, or null. A tied tensor may be saved under any of its
  /// names.
  const stored* find_any(const std::vector<std::string>& names) const;
  /// Every file that was opened, the index included.
  const std::vector<std::filesystem::path>& files() const { return files_; }

private:
  void add_file(const std::filesystem::path& path);
  void add_shards(const std::filesystem::path& index);

  std::vector<std::filesystem::path> files_;
  std::list<safetensors_reader> readers_;
  std::map<std::string, stored> tensors_;
};

} // namespace starling
