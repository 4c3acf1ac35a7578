#include <bit>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/safetensors/safetensors.hpp>

namespace starling {

void refuse_tensor(const std::string& name, const std::string& flaw) {
  throw std::runtime_error(
      fmt::format("its tensor {} {}; save it again, from the model that is to be trained",
                  config::printable(name), config::printable(flaw)));
}

void check_shape(const std::string& name, const std::vector<int64_t>& found,
                 const std::vector<int64_t>& wanted) {
  if (found != wanted)
    refuse_tensor(name, fmt::format("has the shape [{}], not [{}]", fmt::join(found, ", "),
                                    fmt::join(wanted, ", ")));
}

const safetensors_shards::stored& stored_for(const safetensors_shards& model,
                                             const named_tensor& item) {
  const auto* found = model.find_any(item.names());
  if (found == nullptr)
    refuse_tensor(item.name, "is missing");
  const auto& entry = *found->entry;
  check_shape(item.name, entry.shape, item.shape);
  if (entry.type == nullptr || entry.type->is_real != item.type->is_real)
    refuse_tensor(item.name, fmt::format("is {}, not {}", entry.code, item.type->code));
  return *found;
}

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
                             const weights& model, std::map<std::string, std::string> metadata) {
  // The widest types come first, so that every tensor is aligned when the file is mapped.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) {
    return std::tuple(-static_cast<int>(tensors[index].type->bytes), tensors[index].home, index);
  });
  std::vector<safetensors_entry> entries;
  for (const size_t index : order) {
    const auto& item = tensors[index];
    safetensors_entry entry{item.name, std::string(item.type->code), item.shape,
                            item.size() * item.type->bytes};
    entries.push_back(entry);
    for (const auto& alias : item.aliases)
      entries.emplace_back(entry).name = alias;
  }
  metadata["format"] = "pt";
  atomic_file out(path);
  out.write(safetensors_header(entries, metadata));
  const weights on_host{model.parameters.to({}), model.buffers};
  const auto slices = slices_of(tensors);
  std::vector<char> block;
  for (const size_t index : order) {
    const auto& item = tensors[index];
    const char* values = flat_tensor(on_host, item.home).data<char>() + slices[index].first_byte;
    const size_t size_bytes = item.size() * item.type->bytes;
    if (item.type->bytes != size_of(flat_tensor(on_host, item.home).type())) {
      block.resize(size_bytes);
      item.type->store(values, item.size(), block.data());
      values = block.data();
    }
    for (size_t copy = 0; copy <= item.aliases.size(); ++copy)
      out.write({values, size_bytes});
  }
  return out.commit();
}

weights load_safetensors(const safetensors_shards& saved, const layout& tensors) {
  const auto model = zeros_like(sizes_of(tensors));
  const auto slices = slices_of(tensors);
  for (auto part = slices.begin(); const auto& item : tensors) {
    const auto& [file, entry] = stored_for(saved, item);
    file->read(*entry,
               tensor(flat_tensor(model, item.home)).mutable_data<char>() + (part++)->first_byte);
  }
  if (screened(model, {}).parameters.empty())
    throw std::runtime_error("some of its values are not finite; use an earlier model");
  return model;
}

} // namespace starling
