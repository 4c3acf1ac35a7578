#include <fstream>
#include <set>

#include <zlib.h>

#include <starling/kernels/random.hpp>
#include <starling/runtime/node/workload/shards.hpp>
#include <starling/runtime/node/workload/splits.hpp>
#include <starling/runtime/storage/safetensors/safetensors_reader.hpp>
#include <starling/runtime/training/data/built_in.hpp>
#include <starling/runtime/training/data/idx.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/scratch_folder.hpp>

namespace starling::test::data_tests {
namespace {

namespace fs = std::filesystem;

std::string idx_file(const std::vector<uint32_t>& shape, const std::string& values) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  for (const uint32_t extent : shape)
    for (const unsigned shift : {24U, 16U, 8U, 0U})
      bytes += static_cast<char>(extent >> shift);
  return bytes + values;
}

/// Two training images and one test image, of 1 x 2 pixels.
struct idx_folder : scratch_folder {
  idx_folder() {
    put("train-images-idx3-ubyte", train_images);
    put("train-labels-idx1-ubyte", idx_file({2}, {0, 2}));
    put("t10k-images-idx3-ubyte", idx_file({1, 1, 2}, {0, 0}));
    put("t10k-labels-idx1-ubyte", idx_file({1}, {1}));
  }

  void put(const std::string& name, const std::string& bytes) const {
    std::ofstream(path / name, std::ios::binary) << bytes;
  }

  void put_gzipped(const std::string& name, const std::string& bytes) const {
    auto* out = gzopen((path / name).c_str(), "wb");
    gzwrite(out, bytes.data(), static_cast<unsigned>(bytes.size()));
    gzclose(out);
  }

  std::string error() const {
    return message_of<std::runtime_error>([&] { read_idx_folder(path); });
  }

  std::string train_images = idx_file({2, 1, 2}, {0, '\xff', '\xff', 0});
};

} // namespace

TEST_CASE("shards are disjoint, cover the data, and differ in size by at most one") {
  random_stream draws(1, "shards");
  for (int trial = 0; trial < 200; ++trial) {
    const int workers = 1 + draws.below(12);
    const int examples = workers + draws.below(trial % 2 == 0 ? 5 : 500);
    INFO(examples << " examples for " << workers);
    const shards whole(examples, workers, 1000, draws.bits()); // One batch is a whole shard.
    std::multiset<int64_t> rows;
    for (int rank = 0; rank < workers; ++rank) {
      const auto shard = whole.batch(rank, trial);
      REQUIRE(
          (std::ssize(shard) == examples / workers || std::ssize(shard) == examples / workers + 1));
      rows.insert(shard.begin(), shard.end());
    }
    for (int64_t expected = 0; const int64_t row : rows)
      REQUIRE(row == expected++);
    REQUIRE(std::ssize(rows) == examples);
  }
}

TEST_CASE("an epoch repeats no row, drops the short batch, and is dealt afresh") {
  const shards dealer(1003, 4, 16, 1);
  REQUIRE(dealer.batches_per_epoch() == 15);
  const auto rows_of = [&](int rank, int epoch) {
    std::set<int64_t> rows;
    for (int batch = 0; batch < 15; ++batch)
      std::ranges::copy(dealer.batch(rank, 15 * epoch + batch), std::inserter(rows, rows.end()));
    return rows;
  };
  auto all = rows_of(0, 0);
  for (const int rank : {1, 2, 3})
    all.merge(rows_of(rank, 0));
  CHECK(all.size() == size_t{4} * 15 * 16);
  auto two_epochs = rows_of(0, 0);
  two_epochs.merge(rows_of(0, 1));
  CHECK(two_epochs.size() > 390); // By chance 240·240/1003, about 57, of the 480 are in both.
  CHECK(shards(1003, 4, 16, 2).batch(0, 0) != dealer.batch(0, 0));
}

TEST_CASE("a Dirichlet split covers the data once, with the skew that alpha predicts") {
  constexpr int workers = 5;
  dataset data{.classes = 200};
  for (int row = 0; row < 200'000; ++row)
    data.train.targets.push_back(static_cast<float>(row % 200));
  const double alpha = GENERATE(0.05, 0.5, 10.0);
  const auto split = dirichlet_split(data, workers, alpha, 64, 1).value();
  std::set<int64_t> seen;
  double squares = 0;
  for (const auto& rows : split) {
    seen.insert(rows.begin(), rows.end());
    std::vector<double> counts(200);
    for (const int64_t row : rows)
      ++counts[row % 200];
    for (const double count : counts)
      squares += std::pow(count / 1000 - 1.0 / workers, 2);
  }
  CHECK(seen.size() == 200'000);
  CHECK(is_near(squares / (200 * workers), 0.2 * 0.8 / (workers * alpha + 1), 0, 0.15));

  shards dealer(200'000, workers, 64, 1);
  dealer.fix(split);
  std::set<int64_t> pass;
  for (int64_t position = 0; position < std::ssize(split[3]) / 64; ++position)
    for (const int64_t row : dealer.batch(3, position))
      REQUIRE(pass.insert(row).second);
  CHECK(std::ranges::includes(std::set(split[3].begin(), split[3].end()), pass));
}

TEST_CASE("a Dirichlet split that cannot give every worker a batch is refused") {
  dataset data{.classes = 2};
  data.train.targets = {0, 1, 0, 1, 0, 1};
  CHECK(!dirichlet_split(data, 3, 0.5, 3, 1));
}

TEST_CASE("IDX files are read and standardised, however they are packed or named") {
  const idx_folder folder;
  const auto fingerprint = read_idx_folder(folder.path).fingerprint();
  SECTION("plain and gzipped side by side") {
    folder.put_gzipped("train-images-idx3-ubyte.gz", folder.train_images);
  }
  SECTION("gzipped, with another spelling") {
    fs::remove(folder.path / "train-images-idx3-ubyte");
    folder.put_gzipped("EMNIST-Train-Images.idx3-ubyte.GZ", folder.train_images);
  }
  const auto data = read_idx_folder(folder.path);
  CHECK(data.fingerprint() == fingerprint);
  CHECK(data.classes == 3);
  CHECK(data.shape == std::vector<int64_t>{1, 2});
  std::vector<float> inputs(4);
  std::vector<float> targets(2);
  data.gather(data.train, std::array<int64_t, 2>{1, 0}, inputs.data(), targets.data());
  CHECK(inputs == std::vector<float>{1, -1, -1, 1});
  CHECK(targets == std::vector<float>{2, 0});
}

TEST_CASE("a bad IDX file is named, with its fault") {
  const auto [bytes, fault] = GENERATE(table<std::string, std::string>({
      {"", "cut off"},
      {"<html>", "not in the IDX format"},
      {std::string("\0\0\x0d\3", 4), "unsigned bytes"},
      {idx_file({2}, {0, 0}), "mixed up"},
      {idx_file({2, 1, 2}, "abc"), "cut off"},
      {idx_file({2, 1, 2}, "abcde"), "longer than"},
      {idx_file({0, 1, 2}, ""), "must hold"},
      {idx_file({~0U, ~0U, ~0U}, ""), "must hold"},
      {idx_file({~0U, 1, 1}, ""), "cut off"},
      {idx_file({1, 1, 2}, "ab"), "matching pair"},
  }));
  const idx_folder folder;
  folder.put("train-images-idx3-ubyte", bytes);
  require_mention(folder.error(), "train-images-idx3-ubyte");
  require_mention(folder.error(), fault);
}

TEST_CASE("a folder with a missing, doubled, damaged or mismatched file is refused") {
  const idx_folder folder;
  const auto images = folder.path / "train-images-idx3-ubyte";
  SECTION("missing") {
    fs::remove(images);
    require_mention(folder.error(), "no file is named like train-images");
  }
  SECTION("doubled") {
    folder.put("other-train-images", folder.train_images);
    require_mention(folder.error(), "keep one");
  }
  SECTION("without its gzip checksum") {
    folder.put_gzipped(images.filename(), folder.train_images);
    fs::resize_file(images, fs::file_size(images) - 6);
    require_mention(folder.error(), "damaged");
  }
  SECTION("test images of another size") {
    folder.put("t10k-images-idx3-ubyte", idx_file({1, 2, 1}, {0, 0}));
    require_mention(folder.error(), "2 x 1");
  }
}

TEST_CASE("a safetensors header whose sizes are not whole numbers is refused") {
  const scratch_folder folder;
  const auto open_with = [&](const std::string& shape, const std::string& end) {
    const auto header =
        R"({"x":{"dtype":"U8","shape":[)" + shape + R"(],"data_offsets":[0,)" + end + "]}}";
    std::ofstream(folder.path / "x", std::ios::binary)
        << static_cast<char>(header.size()) << std::string(7, '\0') << header << "ab";
    return safetensors_reader(folder.path / "x");
  };
  CHECK(open_with("2", "2").find("x")->size == 2);
  const std::string bad = GENERATE("2.5", "-2", "5e19");
  require_mention(message_of<std::runtime_error>([&] { open_with(bad, "2"); }), "damaged");
  require_mention(message_of<std::runtime_error>([&] { open_with("2", bad); }), "damaged");
}

TEST_CASE("Fashion-MNIST has its published size and scale") {
  const auto data = load_dataset({}, 1);
  CHECK(data.train.size() == 60'000);
  CHECK(data.test.size() == 10'000);
  CHECK(data.classes == 10);
  CHECK(data.scale.value_or(pixel_scale{}).mean == 0.2860);
  CHECK(data.scale.value_or(pixel_scale{}).deviation == 0.3530);
}

} // namespace starling::test::data_tests
