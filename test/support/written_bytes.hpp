#pragma once

#include <vector>

#include <starling/runtime/transport/frames/byte_stream.hpp>

namespace starling::test {

/// A stream that keeps what is written to it, and has nothing to read.
struct written_bytes : wire::byte_stream {
  std::vector<char> all;

  size_t read(std::span<char> /*room*/) override { return 0; }

  void write(std::span<const char> head, std::span<const char> body) override {
    for (const auto part : {head, body})
      all.insert(all.end(), part.begin(), part.end());
  }
};

} // namespace starling::test
