#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/config/text.hpp>
#include <starling/runtime/storage/safetensors/json_sizes.hpp>
#include <starling/runtime/storage/safetensors/safetensors_reader.hpp>

namespace starling {
namespace {

using nlohmann::json;

constexpr uint64_t header_bytes_max = 100'000'000; // The format's own limit.
constexpr size_t values_in_block = size_t{1} << 20U;

[[noreturn]] void refuse_header() {
  throw damaged_safetensors("its header is damaged; save it again");
}

[[noreturn]] void refuse_cut() {
  throw damaged_safetensors("it is cut off; copy or save it again");
}

safetensors_reader::entry entry_of(const json& given, uint64_t data_begin, uint64_t file_size) {
  const auto code = given.at("dtype").get<std::string>();
  const uint64_t begin = size_in(given.at("data_offsets").at(0));
  const uint64_t end = size_in(given.at("data_offsets").at(1));
  safetensors_reader::entry item{.code = config::printable(code, 20),
                                 .type = element_type::coded(code),
                                 .shape = shape_in(given.at("shape")),
                                 .begin = data_begin + begin};
  if (begin > end || std::ranges::any_of(item.shape, [](int64_t length) { return length < 0; }))
    refuse_header();
  if (end > file_size - data_begin)
    refuse_cut();
  item.size_bytes = end - begin;
  if (item.type == nullptr)
    return item;
  auto bytes = static_cast<double>(item.type->bytes); // A product of doubles cannot wrap round.
  for (const int64_t length : item.shape)
    bytes *= static_cast<double>(length);
  if (bytes != static_cast<double>(end - begin))
    refuse_header();
  item.size = (end - begin) / item.type->bytes;
  return item;
}

std::ifstream open_to_read(const std::filesystem::path& path) {
  std::ifstream in(path, std::ios::binary);
  in.peek(); // A folder opens, and fails only when it is read.
  if (!in.is_open() || in.bad())
    throw std::runtime_error(fmt::format("cannot read {}: {}; correct the path", path.string(),
                                         std::generic_category().message(errno)));
  return in;
}

} // namespace

safetensors_reader::safetensors_reader(const std::filesystem::path& path)
    : safetensors_reader(std::make_unique<std::ifstream>(open_to_read(path))) {}

safetensors_reader::safetensors_reader(std::unique_ptr<std::istream> file) : in_(std::move(file)) {
  const auto size = static_cast<uint64_t>(in_->seekg(0, std::ios::end).tellg());
  uint64_t length = 0;
  in_->seekg(0).read(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > header_bytes_max || in_->peek() != '{')
    throw damaged_safetensors(
        "it is cut off, or is not a safetensors file; write one with safetensors.torch.save_file");
  if (sizeof(length) + length > size)
    refuse_cut();
  std::string text(length, '\0');
  in_->read(text.data(), std::ssize(text));
  try {
    const auto header = json::parse(text);
    for (const auto& [name, given] : header.items())
      if (name != "__metadata__")
        entries_[name] = entry_of(given, sizeof(length) + length, size);
      else if (given.is_object())
        for (const auto& [key, value] : given.items())
          metadata_[key] =
              value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
  } catch (const json::exception&) {
    refuse_header();
  }
  frozen_digest_ = metadata(frozen_key).value_or("");
}

std::optional<std::string> safetensors_reader::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end())
    return std::nullopt;
  if (!found->second)
    refuse_header();
  return found->second;
}

const safetensors_reader::entry* safetensors_reader::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<std::string> safetensors_reader::names() const {
  std::vector<std::string> all;
  all.reserve(entries_.size());
  for (const auto& item : entries_)
    all.push_back(config::printable(item.first, 80));
  return all;
}

void safetensors_reader::read(const entry& item, char* to) {
  const size_t wide_bytes = item.type->is_real ? sizeof(float) : sizeof(int64_t);
  std::vector<char> block(std::min(item.size, values_in_block) * item.type->bytes);
  auto part = item;
  for (size_t done = 0; done < item.size; done += part.size) {
    part.begin = item.begin + done * item.type->bytes;
    part.size = std::min(item.size - done, values_in_block);
    part.size_bytes = part.size * item.type->bytes;
    read_raw(part, block.data());
    item.type->load(block.data(), part.size, to + done * wide_bytes);
  }
}

void safetensors_reader::read_raw(const entry& item, char* to) {
  if (!in_->seekg(static_cast<std::streamoff>(item.begin))
           .read(to, static_cast<std::streamsize>(item.size_bytes)))
    refuse_cut();
}

} // namespace starling
