#pragma once

#include <vector>

#include <starling/kernels/row_operations.hpp>

namespace starling::kernels {

/// Batcher's odd-even merge sort (AFIPS 1968): calls `exchange` with each pair of places to put in
/// order, so as to sort `count` values that come in sorted runs of `sorted_run`, a power of two.
/// The pairs do not depend on the values, so every lane or thread can sort a column of its own.
template <class Exchange>
constexpr void for_each_exchange(int count, int sorted_run, Exchange exchange) {
  for (int run = sorted_run; run < count; run *= 2)
    for (int gap = run; gap > 0; gap /= 2)
      for (int start = gap % run; start + gap < count; start += 2 * gap)
        for (int low = start; low < start + gap && low + gap < count; ++low)
          if (low / (2 * run) == (low + gap) / (2 * run))
            exchange(row_pair{low, low + gap});
}

inline std::vector<row_pair> sorting_network(int count, int sorted_run = 1) {
  std::vector<row_pair> pairs;
  for_each_exchange(count, sorted_run, [&](row_pair pair) { pairs.push_back(pair); });
  return pairs;
}

} // namespace starling::kernels
