#include <algorithm>
#include <cerrno>
#include <cmath>
#include <memory>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <zlib.h>

#include <starling/config/text.hpp>
#include <starling/runtime/training/data/idx.hpp>

namespace starling {
namespace {

namespace fs = std::filesystem;
using split_names = std::vector<std::string>;

constexpr double file_values_max = 8e9;
constexpr uint8_t unsigned_byte_type = 0x08;

[[noreturn]] void refuse(const fs::path& file, std::string_view problem) {
  throw std::runtime_error(fmt::format("{}: {}", file.string(), problem));
}

/// zlib reads plain files too.
class byte_source {
public:
  explicit byte_source(fs::path file) : file_(std::move(file)), in_(gzopen(file_.c_str(), "rbe")) {
    if (!in_)
      refuse(file_, "cannot open it: " + std::generic_category().message(errno));
  }

  /// Memory grows with what the file really holds, not with what its header claims.
  std::vector<uint8_t> read_up_to(size_t count) {
    constexpr size_t first_block_bytes = size_t{64} << 10U;
    std::vector<uint8_t> bytes;
    for (bool more = true; more && bytes.size() < count;) {
      const size_t held = bytes.size();
      const size_t wanted = std::min(std::max(first_block_bytes, 3 * held), count - held);
      bytes.resize(held + wanted);
      const size_t got = gzfread(&bytes[held], 1, wanted, in_.get());
      bytes.resize(held + got);
      more = got == wanted;
    }
    int status = Z_OK;
    if (gzerror(in_.get(), &status); status != Z_OK)
      refuse(file_, "it is damaged or cut off; copy it again");
    return bytes;
  }

  std::vector<uint8_t> read(size_t count) {
    auto bytes = read_up_to(count);
    if (bytes.size() < count)
      refuse(file_,
             fmt::format("it is cut off, {} bytes early; copy it again", count - bytes.size()));
    return bytes;
  }

private:
  struct closer {
    void operator()(gzFile file) const { gzclose(file); }
  };

  fs::path file_;
  std::unique_ptr<gzFile_s, closer> in_;
};

struct idx_array {
  std::vector<int64_t> shape;
  std::vector<uint8_t> values;
};

idx_array read_idx(const fs::path& file, int dimensions_min, int dimensions_max) {
  byte_source in(file);
  const auto magic = in.read(4);
  if (magic[0] != 0 || magic[1] != 0)
    refuse(file, "it is not in the IDX format; use MNIST-style files, plain or gzipped");
  if (magic[2] != unsigned_byte_type)
    refuse(file,
           fmt::format("its values are of type {:#04x}; save them as unsigned bytes", magic[2]));
  const int dimensions = magic[3];
  if (dimensions < dimensions_min || dimensions > dimensions_max)
    refuse(file, fmt::format("it has {} dimensions, where labels have 1 and images 2 to 4; check "
                             "that the files are not mixed up",
                             dimensions));
  idx_array array;
  double count = 1;
  while (std::ssize(array.shape) < dimensions) {
    int64_t extent = 0;
    for (const uint8_t digit : in.read(4))
      extent = extent * 256 + digit;
    array.shape.push_back(extent);
    count *= static_cast<double>(extent);
  }
  if (count == 0 || count > file_values_max)
    refuse(file, fmt::format("its header says {} values; an IDX file must hold from 1 to {:.0e}",
                             fmt::join(array.shape, " x "), file_values_max));
  array.values = in.read(static_cast<size_t>(count));
  if (!in.read_up_to(1).empty())
    refuse(file, "it is longer than its header says; save it again");
  return array;
}

/// Where a file is there both plain and gzipped, as after unpacking, the plain one is taken.
fs::path find_file(const fs::path& folder, const split_names& splits, const std::string& content) {
  const auto is_match = [&](const std::string& name) {
    const auto holds = [&](const std::string& word) { return name.find(word) != name.npos; };
    return holds(content) && std::ranges::any_of(splits, holds);
  };
  std::vector<std::string> names;
  for (const auto& item : fs::directory_iterator(folder)) {
    const auto name = item.path().filename().string();
    const bool is_unpacked =
        config::lower_case(name).ends_with(".gz") && is_regular_file(folder / item.path().stem());
    if (item.is_regular_file() && !name.starts_with('.') && !is_unpacked &&
        is_match(config::lower_case(name)))
      names.push_back(name);
  }
  std::ranges::sort(names);
  if (names.empty())
    refuse(folder, fmt::format("no file is named like {}-{}-idx{}-ubyte; add or rename it",
                               splits[0], content, content == "images" ? 3 : 1));
  if (names.size() > 1)
    refuse(folder, fmt::format("{} could each be the {}; keep one of them in this folder",
                               config::listed(names, "and"), content));
  return folder / names[0];
}

example_set read_split(const fs::path& folder, const split_names& splits,
                       std::vector<int64_t>& shape) {
  const auto images_file = find_file(folder, splits, "images");
  const auto labels_file = find_file(folder, splits, "labels");
  auto images = read_idx(images_file, 2, 4);
  const auto labels = read_idx(labels_file, 1, 1);
  if (images.shape[0] != labels.shape[0])
    refuse(labels_file,
           fmt::format("it has {} labels for the {} images of {}; use a matching pair",
                       labels.shape[0], images.shape[0], images_file.filename().string()));
  images.shape.erase(images.shape.begin());
  if (!shape.empty() && images.shape != shape)
    refuse(images_file, fmt::format("its images are {}, but those for training are {}; resize them",
                                    fmt::join(images.shape, " x "), fmt::join(shape, " x ")));
  shape = images.shape;
  return {.inputs = std::move(images.values),
          .targets = {labels.values.begin(), labels.values.end()}};
}

pixel_scale measure_scale(const std::vector<uint8_t>& pixels) {
  uint64_t sum = 0;
  uint64_t square_sum = 0;
  for (const uint64_t pixel : pixels) {
    sum += pixel;
    square_sum += pixel * pixel;
  }
  const auto count = static_cast<double>(pixels.size());
  const double mean = static_cast<double>(sum) / count;
  const double variance = std::max(0.0, static_cast<double>(square_sum) / count - mean * mean);
  const auto rounded = [](double in_pixels) { return std::round(in_pixels / 255 * 1e4) / 1e4; };
  const double deviation = rounded(std::sqrt(variance));
  return {.mean = rounded(mean), .deviation = deviation > 0 ? deviation : 1};
}

} // namespace

dataset read_idx_folder(const fs::path& folder) {
  if (!is_directory(folder))
    refuse(folder, "there is no such folder; give the one that holds the four IDX files");
  dataset data;
  data.train = read_split(folder, {"train"}, data.shape);
  data.test = read_split(folder, {"t10k", "test"}, data.shape);
  data.classes = 1 + static_cast<int64_t>(std::max(std::ranges::max(data.train.targets),
                                                   std::ranges::max(data.test.targets)));
  data.scale = measure_scale(std::get<std::vector<uint8_t>>(data.train.inputs));
  return data;
}

} // namespace starling
