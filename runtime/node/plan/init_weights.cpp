#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/plan/init_weights.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/safetensors/safetensors.hpp>

namespace starling {
namespace {

using stored_tensor = safetensors_shards::stored;

/// Types that only a frozen tensor can have. They are copied, and never converted.
bool is_same_rare_type(std::string_view name, std::string_view code) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 8> types{
      {{"float64", "F64"},
       {"float8_e4m3fn", "F8_E4M3"},
       {"float8_e5m2", "F8_E5M2"},
       {"float8_e8m0fnu", "F8_E8M0"},
       {"complex64", "C64"},
       {"uint16", "U16"},
       {"uint32", "U32"},
       {"uint64", "U64"}}};
  return std::ranges::count(types, std::pair(name, code)) > 0;
}

/// The tensor's values in `type`, or nothing if they cannot be converted to it.
std::optional<std::vector<char>> values_as(const stored_tensor& found, std::string_view type) {
  const auto& [file, entry] = found;
  const auto* wanted = element_type::named(type);
  if (wanted != nullptr ? wanted == entry->type : is_same_rare_type(type, entry->code)) {
    std::vector<char> bytes(entry->size_bytes);
    file->read_raw(*entry, bytes.data());
    return bytes;
  }
  if (wanted == nullptr || entry->type == nullptr || wanted->is_real != entry->type->is_real)
    return std::nullopt;
  std::vector<char> wide(entry->size * (wanted->is_real ? sizeof(float) : sizeof(int64_t)));
  file->read(*entry, wide.data());
  std::vector<char> bytes(entry->size * wanted->bytes);
  wanted->store(wide.data(), entry->size, bytes.data());
  return bytes;
}

/// Whether the tensor has the type, shape and checksum that `fingerprint` spells out.
bool has_fingerprint(const stored_tensor& found, const std::string& fingerprint) {
  const auto type = fingerprint.substr(0, fingerprint.find('['));
  const auto start = fmt::format("{}[{}] of checksum ", type, fmt::join(found.entry->shape, ", "));
  const auto bytes = fingerprint.starts_with(start) ? values_as(found, type) : std::nullopt;
  return bytes &&
         fingerprint ==
             fmt::format("{}{:08x}", start,
                         crc32_z(0, reinterpret_cast<const Bytef*>(bytes->data()), bytes->size()));
}

/// The names in the file that are neither `shared` nor `used`.
std::vector<std::string> names_beside(const safetensors_shards& init, const layout& shared,
                                      std::set<std::string> used = {}) {
  for (const auto& item : shared)
    std::ranges::copy(with_uncompiled(item.names()), std::inserter(used, used.end()));
  std::vector<std::string> others;
  for (const auto& [name, found] : init.tensors())
    if (!used.contains(name))
      others.push_back(name);
  return others;
}

void refuse_unused(const std::vector<std::string>& names) {
  if (!names.empty())
    throw std::runtime_error(fmt::format(
        "the model has no use for its {} {}; build the model that the file is of, or save the file "
        "again with only the model's tensors",
        names.size() == 1 ? "tensor" : "tensors", config::printable(config::listed(names, "and"))));
}

void check_ties(const safetensors_shards& init, const named_tensor& item) {
  const auto names = with_uncompiled(item.names());
  const auto* first = init.find_any(names);
  for (const auto& name : names)
    if (const auto* other = init.find_any({name});
        other != nullptr && other != first &&
        values_as(*other, item.type->name) != values_as(*first, item.type->name))
      throw std::runtime_error(fmt::format(
          "its tensors {} differ, and the model ties them; untie them, or save only one",
          config::printable(config::listed(names, "and"))));
}

void check_missing_frozen(const safetensors_shards& init, const model_description& model) {
  auto missing = model.frozen();
  std::erase_if(missing, [&](const auto& item) { return init.tensors().contains(item.first); });
  const auto& expected = init.tensors().begin()->second.file->frozen_digest();
  if (!missing.empty() && !expected.empty() && expected != digest_of_frozen(missing))
    throw std::runtime_error(fmt::format(
        "it lacks the frozen tensors, such as {}, and was trained with other values of them than "
        "the model has now; load them in your script before join, from that run's own init",
        config::printable(missing.begin()->first)));
}

} // namespace

std::string digest_of_frozen(const std::map<std::string, std::string>& frozen) {
  sha256 digest;
  for (const auto& [name, fingerprint] : frozen)
    digest.add(fmt::format("{}={}\n", name, fingerprint));
  return short_digest(digest.digest());
}

void load_frozen(const safetensors_shards& init, const std::vector<frozen_tensor>& frozen) {
  for (const auto& item : frozen) {
    const auto* found = init.find_any(with_uncompiled(item.names));
    if (found == nullptr)
      continue;
    check_shape(item.names.front(), found->entry->shape, item.shape);
    auto bytes = values_as(*found, item.type);
    if (!bytes)
      refuse_tensor(item.names.front(),
                    fmt::format("is {}, not {}", found->entry->code, item.type));
    if (!bytes->empty())
      item.load(*bytes);
  }
}

void check_init_fits(const safetensors_shards& init, const layout& shared,
                     const std::vector<frozen_tensor>& frozen) {
  for (const auto& item : shared)
    stored_for(init, item);
  std::set<std::string> used;
  for (const auto& item : frozen)
    std::ranges::copy(with_uncompiled(item.names), std::inserter(used, used.end()));
  refuse_unused(names_beside(init, shared, std::move(used)));
}

weights read_init_weights(const safetensors_shards& init, const model_description& model) {
  auto values = load_safetensors(init, model.tensors());
  for (const auto& item : model.tensors())
    check_ties(init, item);
  std::vector<std::string> unused;
  for (const auto& name : names_beside(init, model.tensors())) {
    const auto& found = init.tensors().at(name);
    const auto is_it = [&](const auto& own) { return has_fingerprint(found, own.second); };
    const auto own = model.frozen().find(name);
    if (own != model.frozen().end() && !is_it(*own))
      throw std::runtime_error(fmt::format(
          "the workers have not loaded its frozen tensor {}, which is never sent; put the file on "
          "every worker's machine",
          config::printable(name)));
    // A description has a frozen tensor that is tied under only one of its names.
    if (own == model.frozen().end() && std::ranges::none_of(model.frozen(), is_it))
      unused.push_back(name);
  }
  refuse_unused(unused);
  check_missing_frozen(init, model);
  return values;
}

} // namespace starling
