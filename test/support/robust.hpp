#pragma once

#include <string>
#include <vector>

#include <starling/actors/algorithms/attacks/attack.hpp>

namespace starling::test {

using floats = std::vector<float>;

/// What `reader` makes of a table with these keys, each given as in `--set`. Throws as a cluster
/// file would.
template <class Reader>
auto read_keys(const std::string& table, const std::vector<std::string>& keys, Reader reader) {
  config::document file("[" + table + "]", "test.toml");
  const auto prefix = table + ".";
  for (const auto& key : keys)
    file.set(prefix + key);
  auto result = reader(file.table(table));
  file.check();
  return result;
}

inline aggregator aggregator_with(const std::vector<std::string>& keys) {
  return read_keys("aggregation", keys, aggregator::read);
}

inline robust::named<robust::pre_aggregator> pre_aggregator_with(
    const std::vector<std::string>& keys) {
  return read_keys("aggregation", keys, [](const config::section& table) {
    return robust::read_pre_aggregators(table, {}).at(0);
  });
}

inline attack attack_with(const std::vector<std::string>& keys) {
  return read_keys("fault", keys, attack::read);
}

inline std::vector<tensor> rows_of(const std::vector<floats>& values) {
  std::vector<tensor> rows(values.size());
  std::ranges::transform(values, rows.begin(), [](const auto& row) { return tensor::of(row); });
  return rows;
}

/// Standard normal values.
inline std::vector<tensor> random_rows(int count, size_t length, uint64_t seed, device where = {}) {
  random_draws draws({seed, "rows"});
  std::vector<tensor> rows(count);
  std::ranges::generate(rows, [&] { return draws.normal(length).to(where); });
  return rows;
}

/// No values if there is no tensor.
inline floats fetched(const std::optional<tensor>& values) {
  const auto host = values.value_or(tensor()).to({});
  return {host.values().begin(), host.values().end()};
}

} // namespace starling::test
