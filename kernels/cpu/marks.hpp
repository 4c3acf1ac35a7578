// A bit for each value of a block, set if the value passes a test.
//
// There is no include guard: as with element_math.hpp, a file includes this inside its own
// namespace, once for each instruction set, after blocks.hpp and after defining `hn`.

constexpr size_t word_bits = 64;

using block_marks = std::array<uint64_t, block_size / word_bits>;

/// The marks of the `count` values from `first` on, which fill whole vectors of `Tag`.
template <class Tag, class Test>
HWY_INLINE uint64_t word_of(Tag tag, const Test& test, size_t first, size_t count) {
  uint64_t word = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < count; i += hn::MaxLanes(Tag{})) {
    uint64_t bits = 0;
    hn::StoreMaskBits(tag, test(tag, first + i), reinterpret_cast<uint8_t*>(&bits));
    word |= bits << i;
  }
  return word;
}

/// Marks the values 0..size-1, and returns how many passed. `test(tag, i)` gives the mask of the
/// lanes of type `Lane` at index `i`.
template <class Lane, class Test>
HWY_INLINE size_t mark(const Test test, size_t size, block_marks& marks) {
  size_t passed = 0;
  for (size_t i = 0; i < size; i += word_bits) {
    const uint64_t word = i + word_bits <= size
                              ? word_of(hn::ScalableTag<Lane>{}, test, i, word_bits)
                              : word_of(hn::CappedTag<Lane, 1>{}, test, i, size - i);
    marks[i / word_bits] = word;
    passed += hwy::PopCount(word);
  }
  return passed;
}
