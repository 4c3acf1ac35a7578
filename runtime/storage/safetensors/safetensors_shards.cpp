#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/config/text.hpp>
#include <starling/runtime/storage/safetensors/safetensors_shards.hpp>

namespace starling {
namespace {

/// The file of each tensor.
std::map<std::string, std::string> weight_map_in(const std::filesystem::path& index) {
  std::ifstream in(index, std::ios::binary);
  if (!in)
    throw std::runtime_error(fmt::format("cannot read {}: {}; correct the path", index.string(),
                                         std::generic_category().message(errno)));
  try {
    return nlohmann::json::parse(in).at("weight_map").get<std::map<std::string, std::string>>();
  } catch (const nlohmann::json::exception&) {
    throw std::runtime_error(fmt::format(
        R"({} is not JSON in UTF-8 with a "weight_map" from tensors to files; give the )"
        "model.safetensors.index.json that was saved with the shards",
        index.string()));
  }
}

} // namespace

safetensors_shards::safetensors_shards(const std::filesystem::path& path) {
  const auto index = path / "model.safetensors.index.json";
  const auto whole = path / "model.safetensors";
  if (std::error_code is_absent; !is_directory(path, is_absent)) {
    if (config::lower_case(path.extension().string()) == ".json")
      add_shards(path);
    else
      add_file(path);
  } else if (exists(index) == exists(whole)) {
    throw std::runtime_error(
        fmt::format("this folder has {} model.safetensors {} model.safetensors.index.json; name "
                    "the file to load",
                    exists(index) ? "both" : "neither", exists(index) ? "and" : "nor"));
  } else if (exists(index)) {
    add_shards(index);
  } else {
    add_file(whole);
  }
}

const safetensors_shards::stored* safetensors_shards::find_any(
    const std::vector<std::string>& names) const {
  for (const auto& name : names)
    if (const auto found = tensors_.find(name); found != tensors_.end())
      return &found->second;
  return nullptr;
}

void safetensors_shards::add_file(const std::filesystem::path& path) {
  auto& file = readers_.emplace_back(path);
  files_.push_back(path);
  for (const auto& [name, entry] : file.entries())
    tensors_.try_emplace(name, stored{&file, &entry});
}

void safetensors_shards::add_shards(const std::filesystem::path& index) {
  files_.push_back(index);
  std::map<std::string, safetensors_reader*> opened;
  for (const auto& [name, shard] : weight_map_in(index)) {
    auto*& file = opened[shard];
    try {
      if (file == nullptr) {
        add_file(index.parent_path() / shard);
        file = &readers_.back();
      }
      if (file->find(name) == nullptr)
        throw std::runtime_error(
            fmt::format("it lacks the tensor {}, which the index puts there; save the model again",
                        config::printable(name)));
    } catch (const std::runtime_error& failure) {
      throw std::runtime_error(
          fmt::format("its shard {}: {}", config::printable(shard), failure.what()));
    }
    tensors_[name] = {file, file->find(name)};
  }
}

} // namespace starling
