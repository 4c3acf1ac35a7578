#pragma once

#include <algorithm>
#include <numeric>

#include <starling/extensions.hpp>

/// The mean of all gradients but the f longest (Gupta and Vaidya's comparative gradient
/// elimination, PODC 2020).
inline std::vector<float> drop_longest(const starling::custom_rule::input& round) {
  const auto& rows = round.gradients;
  std::vector<std::pair<double, size_t>> by_length(rows.rows);
  for (size_t row = 0; row < rows.rows; ++row)
    by_length[row] = {
        std::inner_product(rows[row].begin(), rows[row].end(), rows[row].begin(), 0.0), row};
  std::ranges::sort(by_length);
  by_length.resize(rows.rows - round.faulty);

  std::vector<float> mean(rows.length);
  for (const auto& [length, row] : by_length)
    for (size_t column = 0; column < rows.length; ++column)
      mean[column] += rows[row][column] / static_cast<float>(by_length.size());
  return mean;
}
