#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

// Numbers of any width in bytes, lowest bit first.

namespace starling {

class bit_writer {
public:
  static constexpr unsigned width_max = 56;

  /// `out` has room for all that is written, and for 8 bytes more.
  explicit bit_writer(uint8_t* out) : first_(out), out_(out) {}

  void put(uint64_t bits, unsigned width) {
    word_ |= bits << filled_;
    filled_ += width;
    std::memcpy(out_, &word_, sizeof(word_));
    out_ += filled_ / 8;
    word_ >>= filled_ & ~7U;
    filled_ %= 8;
  }

  /// So many zeros and a one, and then `bits`, of which there are at most 24.
  void put_after_unary(unsigned zeros, uint64_t bits, unsigned width) {
    for (constexpr unsigned most = 31; zeros > most; zeros -= most)
      put(0, most);
    put((bits << 1U | 1U) << zeros, zeros + 1 + width);
  }

  size_t bytes() const { return static_cast<size_t>(out_ - first_) + (filled_ > 0 ? 1 : 0); }

private:
  uint8_t* first_;
  uint8_t* out_;
  uint64_t word_ = 0;
  unsigned filled_ = 0;
};

/// Past the end it reads zeros, which `is_at_the_end` then shows.
class bit_reader {
public:
  explicit bit_reader(std::span<const uint8_t> in) : in_(in) {}

  uint64_t take(unsigned width) {
    const uint64_t bits = peek() & ((uint64_t{1} << width) - 1);
    taken_ += width;
    return bits;
  }

  /// How many zeros come before the next one. It gives up once they are over `limit`.
  unsigned take_unary(unsigned limit) {
    for (unsigned zeros = 0;; zeros += bit_writer::width_max) {
      const auto run = static_cast<unsigned>(std::countr_zero(peek()));
      if (run < bit_writer::width_max || zeros > limit) {
        taken_ += run + 1;
        return zeros + run;
      }
      taken_ += bit_writer::width_max;
    }
  }

  /// Whether all has been read but the zeros that fill the last byte.
  bool is_at_the_end() const { return (taken_ + 7) / 8 == in_.size() && peek() == 0; }

private:
  uint64_t peek() const {
    uint64_t word = 0;
    if (const size_t first = taken_ / 8; first + sizeof(word) <= in_.size())
      std::memcpy(&word, &in_[first], sizeof(word));
    else if (first < in_.size())
      std::memcpy(&word, &in_[first], in_.size() - first);
    return word >> (taken_ % 8);
  }

  std::span<const uint8_t> in_;
  size_t taken_ = 0;
};

} // namespace starling
