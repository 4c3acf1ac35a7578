#include <bit>
#include <utility>

#include <nlohmann/json.hpp>

#include <starling/runtime/output/atomic_file.hpp>
#include <starling/runtime/output/safetensors.hpp>

namespace starling {

std::string save_safetensors(const std::filesystem::path& path, const layout& tensors,
                             const weights& model) {
  // The widest type comes first, so that every tensor is aligned when the file is mapped.
  constexpr std::array order{storage::integer_buffers, storage::parameters, storage::real_buffers};
  nlohmann::ordered_json header{{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const auto home : order) {
    const auto type = home == storage::integer_buffers ? dtype::int64 : dtype::float32;
    for (const auto& item : tensors) {
      if (item.home != home)
        continue;
      const size_t begin = std::exchange(offset, offset + item.size() * size_of(type));
      header[item.name] = {{"dtype", type == dtype::int64 ? "I64" : "F32"},
                           {"shape", item.shape},
                           {"data_offsets", {begin, offset}}};
    }
  }
  auto text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  atomic_file out(path);
  out.write(std::bit_cast<std::array<char, 8>>(uint64_t{text.size()}));
  out.write(text);
  for (const auto home : order) {
    const auto values = flat_tensor(model, home).to({});
    out.write({values.data<char>(), values.size_bytes()});
  }
  return out.commit();
}

} // namespace starling
