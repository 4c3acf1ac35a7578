#include <bit>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/runtime/output/atomic_file.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {

std::string safetensors_type(dtype type) {
  constexpr std::array names{"F32", "I64", "U8"};
  return names.at(static_cast<size_t>(type));
}

std::string safetensors_header(const std::vector<safetensors_entry>& entries,
                               const std::map<std::string, std::string>& metadata) {
  nlohmann::json header{{"__metadata__", metadata}};
  size_t offset = 0;
  for (const auto& item : entries) {
    const size_t begin = std::exchange(offset, offset + item.size_bytes);
    header[item.name] = {
        {"dtype", item.type}, {"shape", item.shape}, {"data_offsets", {begin, offset}}};
  }
  auto text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

std::string save_safetensors(const std::filesystem::path& path, const layout& tensors,
                             const weights& model, const std::optional<pixel_scale>& scale) {
  // The widest type comes first, so that every tensor is aligned when the file is mapped.
  constexpr std::array order{storage::integer_buffers, storage::parameters, storage::real_buffers};
  std::vector<safetensors_entry> entries;
  for (const auto home : order) {
    const auto type = home == storage::integer_buffers ? dtype::int64 : dtype::float32;
    for (const auto& item : tensors)
      if (item.home == home)
        entries.push_back(
            {item.name, safetensors_type(type), item.shape, item.size() * size_of(type)});
  }
  std::map<std::string, std::string> metadata{{"format", "pt"}};
  if (scale)
    metadata["input"] = fmt::format("(x/255 - {:.4f})/{:.4f}", scale->mean, scale->deviation);
  atomic_file out(path);
  out.write(safetensors_header(entries, metadata));
  for (const auto home : order)
    out.write(flat_tensor(model, home));
  return out.commit();
}

} // namespace starling
