// A folder of IDX files. The input has a part for each.

#include <zlib.h>

#include <starling/runtime/training/data/idx.hpp>
#include <starling/test/fuzz/datasets.hpp>

namespace starling::fuzz {
namespace {

void run_idx(std::string_view input) {
  for (const char* name : {"train-images", "train-labels", "t10k-images", "t10k-labels"})
    put_file(name, take_part(input));
  dataset data;
  if (!is_refused([&] { data = read_idx_folder(scratch()); }))
    check_dataset(data);
}

std::string idx_file(const std::vector<uint8_t>& shape) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  size_t size = 1;
  for (const uint8_t extent : shape) {
    bytes += {0, 0, 0, static_cast<char>(extent)};
    size *= extent;
  }
  for (size_t index = 0; index < size; ++index)
    bytes += static_cast<char>(index);
  return bytes;
}

std::string gzipped(const std::string& bytes) {
  const auto path = scratch() / "seed.gz";
  auto* out = gzopen(path.c_str(), "wb");
  gzfwrite(bytes.data(), 1, bytes.size(), out);
  gzclose(out);
  return contents_of(path);
}

/// Most are plain, since gzip's checksum would stop any change before it is parsed.
std::vector<std::string> idx_seeds() {
  const auto folder = [](const std::string& train_images, const std::string& test_images) {
    const std::string gap(separator);
    return train_images + gap + idx_file({2}) + gap + test_images + gap + idx_file({1});
  };
  return {folder(idx_file({2, 1}), idx_file({1, 1})),
          folder(idx_file({2, 2, 3}), idx_file({1, 2, 3})),
          folder(idx_file({2, 3, 1, 2}), idx_file({1, 3, 1, 2})),
          folder(gzipped(idx_file({2, 2, 3})), idx_file({1, 2, 3}))};
}

} // namespace

const target idx{run_idx, idx_seeds};

} // namespace starling::fuzz
