#include <bit>
#include <fstream>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/actors/aggregation/rows.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/output/atomic_file.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {
namespace {

using nlohmann::json;

constexpr uint64_t header_bytes_max = 100'000'000; // The format's own limit.

class safetensors_reader {
public:
  explicit safetensors_reader(const std::filesystem::path& path) : in_(path, std::ios::binary) {
    uint64_t length = 0;
    in_.read(reinterpret_cast<char*>(&length), sizeof(length));
    if (!in_.is_open() || in_.bad())
      throw std::runtime_error(fmt::format("cannot read {}: {}; correct the path", path.string(),
                                           std::generic_category().message(errno)));
    data_begin_ = sizeof(length) + length;
    std::string text(length <= header_bytes_max ? length : 0, '\0');
    in_.read(text.data(), std::ssize(text));
    header_ = json::parse(text, nullptr, false);
    if (!header_.is_object())
      throw std::runtime_error(
          "it is not a safetensors file; write one with safetensors.torch.save_model");
  }

  /// Of tied tensors, a file may have any one.
  void read(const named_tensor& item, char* to) {
    auto entry = header_.find(item.name);
    for (const auto& alias : item.aliases)
      entry = entry != header_.end() ? entry : header_.find(alias);
    if (entry == header_.end())
      refuse(item, "is missing");
    const auto* type = element_type::coded(entry->at("dtype").get<std::string>());
    if (const auto shape = entry->at("shape").get<std::vector<int64_t>>(); shape != item.shape)
      refuse(item,
             config::printable(fmt::format("has the shape [{}], not [{}]", fmt::join(shape, ", "),
                                           fmt::join(item.shape, ", "))));
    if (type == nullptr || type->is_real != item.type->is_real)
      refuse(item, fmt::format("is {}, not {}",
                               config::printable(entry->at("dtype").get<std::string>(), 20),
                               item.type->code));
    const auto [begin, end] = entry->at("data_offsets").get<std::array<uint64_t, 2>>();
    std::vector<char> bytes(item.size() * type->bytes);
    if (end - begin != bytes.size() || !in_.seekg(static_cast<std::streamoff>(data_begin_ + begin))
                                            .read(bytes.data(), std::ssize(bytes)))
      refuse(item, "is cut off");
    type->load(bytes.data(), item.size(), to);
  }

private:
  [[noreturn]] static void refuse(const named_tensor& item, const std::string& flaw) {
    throw std::runtime_error(
        fmt::format("its tensor {} {}; save it again, from the model that is to be trained",
                    config::printable(item.name), flaw));
  }

  std::ifstream in_;
  uint64_t data_begin_ = 0;
  json header_;
};

} // namespace

std::string safetensors_type(dtype type) {
  constexpr std::array names{"F32", "I64", "U8"};
  return names.at(static_cast<size_t>(type));
}

std::string safetensors_header(const std::vector<safetensors_entry>& entries,
                               const std::map<std::string, std::string>& metadata) {
  json header{{"__metadata__", metadata}};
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
  std::map<std::string, std::string> metadata{{"format", "pt"}};
  if (scale)
    metadata["input"] = fmt::format("(x/255 - {:.4f})/{:.4f}", scale->mean, scale->deviation);
  atomic_file out(path);
  out.write(safetensors_header(entries, metadata));
  const weights on_host{model.parameters.to({}), model.buffers};
  const auto offsets = offsets_of(tensors);
  std::vector<char> block;
  for (const size_t index : order) {
    const auto& item = tensors[index];
    const char* values = flat_tensor(on_host, item.home).data<char>() + offsets[index];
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

weights load_safetensors(const std::filesystem::path& path, const layout& tensors) {
  safetensors_reader file(path);
  const auto model = zeros_like(sizes_of(tensors));
  const auto offsets = offsets_of(tensors);
  try {
    for (auto offset = offsets.begin(); const auto& item : tensors)
      file.read(item, tensor(flat_tensor(model, item.home)).mutable_data<char>() + *offset++);
  } catch (const json::exception&) {
    throw std::runtime_error("its header is damaged; save it again");
  }
  if (screened(model, {}).parameters.empty())
    throw std::runtime_error("some of its values are not finite; use an earlier model");
  return model;
}

} // namespace starling
