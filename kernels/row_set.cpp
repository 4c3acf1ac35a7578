#include <starling/kernels/invariant.hpp>
#include <starling/kernels/row_set.hpp>

namespace starling::kernels {
namespace {

void expect_alike(const tensor& row, const tensor& first) {
  invariant(
      row.type() == dtype::float32 && row.size() == first.size() && row.where() == first.where(),
      "the rows of a set are alike");
}

} // namespace

mix even_mix(std::span<const int> rows) {
  mix mean;
  for (const int row : rows)
    mean.push_back({.row = row, .factor = 1 / static_cast<double>(rows.size())});
  return mean;
}

row_set::row_set(std::span<const tensor> rows, distance_reducer reducer)
    : reducer_(std::move(reducer)), sources_(rows.begin(), rows.end()) {
  invariant(!rows.empty(), "a set has a row");
  for (const auto& row : rows) {
    expect_alike(row, rows.front());
    rows_.push_back({{.row = count(), .factor = 1}});
  }
}

row_set row_set::mixed(std::span<const mix> mixes) const {
  invariant(!mixes.empty(), "a set has a row");
  row_set result;
  result.reducer_ = reducer_;
  result.sources_ = sources_;
  for (const auto& row : mixes)
    result.rows_.push_back(in_sources(row));
  return result;
}

row_set row_set::scaled(std::span<const double> factors) const {
  invariant(factors.size() == rows_.size(), "each row has a factor");
  std::vector<mix> mixes(factors.size());
  for (int row = 0; row < count(); ++row)
    mixes[row] = {{.row = row, .factor = factors[row]}};
  return mixed(mixes);
}

row_set row_set::with(const tensor& row) const {
  expect_alike(row, sources_.front());
  auto result = *this;
  result.rows_.push_back({{.row = static_cast<int>(sources_.size()), .factor = 1}});
  result.sources_.push_back(row);
  return result;
}

row_set row_set::with(const mix& row) const {
  auto result = *this;
  result.rows_.push_back(in_sources(row));
  return result;
}

row_operands row_set::operands() const {
  row_operands result{.rows = &rows_, .length = length()};
  for (const auto& source : sources_)
    result.sources.push_back(source.data());
  return result;
}

mix row_set::in_sources(const mix& of_rows) const {
  std::vector<double> factors(sources_.size());
  for (const auto& outer : of_rows)
    for (const auto& inner : rows_.at(outer.row))
      factors[inner.row] += outer.factor * inner.factor;
  mix result;
  for (int source = 0; source < std::ssize(factors); ++source)
    if (factors[source] != 0)
      result.push_back({.row = source, .factor = factors[source]});
  return result;
}

} // namespace starling::kernels
