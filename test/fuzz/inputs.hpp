#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <typeinfo>

#include <starling/kernels/invariant.hpp>
#include <starling/kernels/tensor.hpp>
#include <starling/test/fuzz/target.hpp>
#include <starling/test/support/scratch_folder.hpp>

// From a fuzzer's bytes to what the parsers take, and back for the seeds.

namespace starling::fuzz {

/// Parts an input, where a length would not survive an insertion.
constexpr std::string_view separator = "<part>";

/// One of `count` cases, from the first byte.
inline size_t take_choice(std::string_view& input, size_t count) {
  if (input.empty())
    return 0;
  const auto byte = static_cast<uint8_t>(input.front());
  input.remove_prefix(1);
  return byte % count;
}

inline std::string with_choice(size_t choice, std::span<const char> rest) {
  return static_cast<char>(choice) + std::string(rest.begin(), rest.end());
}

inline std::string_view take_part(std::string_view& input) {
  const auto part = input.substr(0, input.find(separator));
  input.remove_prefix(std::min(input.size(), part.size() + separator.size()));
  return part;
}

inline std::string bytes_of(const tensor& values) {
  return {values.data<char>(), values.data<char>() + values.size_bytes()};
}

/// Of both signs, and no two alike.
inline tensor some_values(size_t size) {
  auto values = tensor::uninitialized(size);
  for (size_t index = 0; index < size; ++index)
    values.mutable_data()[index] = std::sin(static_cast<float>(index + 1));
  return values;
}

inline bool are_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

/// Whether `parse` throws a plain `std::runtime_error`. One of a derived type is the standard
/// library's, such as `filesystem_error`, and goes on as a finding.
template <class Parse>
bool is_refused(const Parse& parse) {
  try {
    parse();
    return false;
  } catch (const std::runtime_error& failure) {
    if (typeid(failure) != typeid(std::runtime_error))
      throw;
    return true;
  }
}

inline const std::filesystem::path& scratch() {
  static const test::scratch_folder folder;
  return folder.path;
}

inline std::filesystem::path put_file(const std::string& name, std::string_view bytes) {
  auto path = scratch() / name;
  remove(path); // Ext4 waits for the disk when a file is truncated and written again.
  invariant((std::ofstream(path, std::ios::binary) << bytes).flush().good(), "there is room");
  return path;
}

inline std::string contents_of(const std::filesystem::path& path) {
  std::string bytes(file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

/// Of two parts, a header and values, with the header's true length. One part is the file itself.
inline std::string safetensors_file(std::string_view input) {
  if (input.find(separator) == input.npos)
    return std::string(input);
  const auto header = take_part(input);
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{header.size()});
  return std::string(length.begin(), length.end()).append(header).append(input);
}

/// The inverse, with two parts.
inline std::string safetensors_input(const std::string& file) {
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof(length));
  return file.substr(sizeof(length)).insert(length, separator);
}

} // namespace starling::fuzz
