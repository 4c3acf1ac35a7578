#include <fstream>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/storage/checkpoints/checkpoint_file.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/safetensors/json_sizes.hpp>
#include <starling/runtime/storage/safetensors/safetensors.hpp>

namespace starling {
namespace {

using nlohmann::json;

constexpr auto format_version = "1";
constexpr auto checksum_name = "sha256";
constexpr size_t checksum_bytes = 64;

void read_exactly(std::istream& in, char* to, size_t count) {
  if (!in.read(to, static_cast<std::streamsize>(count)))
    throw damaged_checkpoint("it is cut off");
}

/// Comes before any parsing, so that no length in a damaged file is believed.
void verify_checksum(std::istream& in, size_t file_bytes) {
  if (file_bytes < sizeof(uint64_t) + checksum_bytes)
    throw damaged_checkpoint("it is cut off");
  sha256 digest;
  std::string block;
  for (size_t left = file_bytes - checksum_bytes; left > 0; left -= block.size()) {
    block.resize(std::min(left, size_t{1} << 20U));
    read_exactly(in, block.data(), block.size());
    digest.add(block);
  }
  block.resize(checksum_bytes);
  read_exactly(in, block.data(), block.size());
  if (block != digest.digest())
    throw damaged_checkpoint("its checksum is wrong");
}

tensor read_tensor(std::istream& in, const json& entry, size_t data_begin, size_t& bytes_left) {
  auto type = dtype::float32;
  for (const auto other : {dtype::int64, dtype::uint8})
    type = entry.at("dtype") == safetensors_type(other) ? other : type;
  const size_t size = size_in(entry.at("shape").at(0));
  if (size > bytes_left / size_of(type))
    throw damaged_checkpoint("its tensors are larger than the file");
  auto values = tensor::uninitialized(size, {}, type);
  bytes_left -= values.size_bytes();
  in.seekg(static_cast<std::streamoff>(data_begin + size_in(entry.at("data_offsets").at(0))));
  read_exactly(in, values.mutable_data<char>(), values.size_bytes());
  return values;
}

} // namespace

void write_checkpoint(const std::filesystem::path& path, const checkpoint& content) {
  std::vector<safetensors_entry> entries;
  for (const auto type : {dtype::int64, dtype::float32, dtype::uint8})
    for (const auto& [name, values] : content.state.tensors())
      if (values.type() == type)
        entries.push_back(
            {name, safetensors_type(type), {std::ssize(values)}, values.size_bytes()});
  entries.push_back({checksum_name, "U8", {checksum_bytes}, checksum_bytes});
  auto facts = json::array();
  for (const auto& item : content.facts)
    facts.push_back(json::array({item.name, item.value}));
  atomic_file out(path);
  out.write(safetensors_header(entries, {{"starling_checkpoint", format_version},
                                         {"starling_version", STARLING_VERSION},
                                         {"run_id", to_hex(content.run)},
                                         {"script", json(content.script).dump()},
                                         {"facts", facts.dump()}}));
  for (const auto& item : std::span(entries).first(entries.size() - 1))
    out.write(content.state.tensors().at(item.name));
  out.write(out.digest_so_far());
  out.commit();
}

checkpoint read_checkpoint(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  if (!in)
    throw config::error(
        fmt::format("cannot read {}: {}", path.string(), std::generic_category().message(errno)));
  size_t bytes_left = file_size(path);
  verify_checksum(in, bytes_left);
  uint64_t header_bytes = 0;
  read_exactly(in.seekg(0), reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes));
  std::string text(std::min<size_t>(header_bytes, bytes_left), '\0');
  read_exactly(in, text.data(), text.size());
  try {
    const auto header = json::parse(text);
    const auto& metadata = header.at("__metadata__");
    if (metadata.at("starling_checkpoint") != format_version)
      throw config::error(
          fmt::format("{} is in a later format, from Starling {}; resume with that release",
                      path.string(), config::printable(metadata.value("starling_version", "?"))));
    const auto run = parse_run_id(metadata.value("run_id", to_hex(0)));
    if (!run)
      throw damaged_checkpoint("its run_id is no id");
    checkpoint content{.run = *run};
    json::parse(metadata.value("script", "{}")).get_to(content.script);
    for (const auto& pair : json::parse(metadata.at("facts").get<std::string>()))
      content.facts.push_back({.name = pair.at(0), .value = pair.at(1)});
    for (const auto& [name, entry] : header.items())
      if (name != "__metadata__" && name != checksum_name)
        content.state.share(name,
                            read_tensor(in, entry, sizeof(header_bytes) + text.size(), bytes_left));
    return content;
  } catch (const json::exception&) {
    throw damaged_checkpoint("its header is not that of a checkpoint");
  }
}

} // namespace starling
