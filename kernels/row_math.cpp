#include <numeric>

#include <starling/kernels/cpu/rows.hpp>
#include <starling/kernels/cuda/rows.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/row_math.hpp>

namespace starling::kernels {
namespace {

tensor reduce_columns(const row_set& rows, const column_operation& work) {
  auto result = tensor::uninitialized(rows.length(), rows.where());
  if (result.empty())
    return result;
  if (rows.where().is_cuda())
    cuda::reduce_columns(rows.operands(), work, result.mutable_data(), rows.where());
  else
    cpu::reduce_columns(rows.operands(), work, result.mutable_data());
  return result;
}

ranks_operation checked(rank_range ranks, const row_set& rows) {
  invariant(rows.count() <= rows_max, "there are few enough rows to sort");
  invariant(0 <= ranks.first && ranks.first <= ranks.last && ranks.last < rows.count(),
            "the ranks lie within the rows");
  return {.first = ranks.first, .last = ranks.last};
}

std::vector<double> distances_of(const row_set& rows, const std::vector<row_pair>& pairs,
                                 precision sums) {
  if (pairs.empty() || rows.length() == 0)
    return std::vector<double>(pairs.size());
  const auto compute = [&] {
    return rows.where().is_cuda() ? cuda::squared_distances(rows.operands(), pairs, rows.where())
                                  : cpu::squared_distances(rows.operands(), pairs, sums);
  };
  return rows.reducer() ? rows.reducer()(pairs.size(), compute) : compute();
}

std::vector<double> distances_to_last(const row_set& rows) {
  const int last = rows.count() - 1;
  std::vector<row_pair> pairs(last);
  for (int row = 0; row < last; ++row)
    pairs[row] = {row, last};
  return distances_of(rows, pairs, precision::full);
}

} // namespace

tensor sum_of(const row_set& rows, const mix& shares) {
  return reduce_columns(rows.mixed({&shares, 1}), first_value_operation{});
}

tensor blend_of(std::span<const tensor> rows, std::span<const double> factors) {
  if (rows.front().empty())
    return rows.front();
  mix shares(factors.size());
  for (int row = 0; auto& next : shares) {
    next = {.row = row, .factor = factors[row]};
    ++row;
  }
  return sum_of(row_set(rows), shares);
}

tensor mean_of_rows(const row_set& rows) {
  std::vector<int> all(rows.count());
  std::iota(all.begin(), all.end(), 0);
  return sum_of(rows, even_mix(all));
}

tensor deviation_of(const row_set& rows) {
  return reduce_columns(rows, deviation_operation{});
}

tensor mean_of_ranks(const row_set& rows, rank_range ranks) {
  return reduce_columns(rows, checked(ranks, rows));
}

tensor mean_of_nearest(const row_set& rows, rank_range center, int kept) {
  invariant(1 <= kept && kept <= rows.count(), "some of the rows are kept");
  return reduce_columns(rows, nearest_operation{.center = checked(center, rows), .kept = kept});
}

matrix squared_distances(const row_set& rows, precision sums) {
  invariant(rows.count() <= rows_max, "there are few enough rows to compare in pairs");
  std::vector<row_pair> pairs;
  for (int first = 0; first < rows.count(); ++first)
    for (int second = first + 1; second < rows.count(); ++second)
      pairs.push_back({first, second});
  const auto distances = distances_of(rows, pairs, sums);
  matrix result(rows.count(), std::vector<double>(rows.count()));
  for (size_t index = 0; const auto [first, second] : pairs)
    result[first][second] = result[second][first] = distances[index++];
  return result;
}

std::vector<double> squared_distances_to(const row_set& rows, const mix& point) {
  return distances_to_last(rows.with(point));
}

std::vector<double> squared_distances_to(const row_set& rows, const tensor& point) {
  return distances_to_last(rows.with(point));
}

std::vector<double> squared_distances_to(std::span<const tensor> rows, const tensor& point) {
  return squared_distances_to(row_set(rows), point);
}

} // namespace starling::kernels
