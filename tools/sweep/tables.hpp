#pragma once

#include <starling/tools/sweep/cell.hpp>
#include <starling/tools/sweep/grid.hpp>

namespace starling::sweep {

/// What a sweep has found.
class findings {
public:
  /// `results` are by cell. `metrics` are paths in summary.json, such as "staleness.mean"; by
  /// default, the accuracy or else a loss. Throws `config::error` for one that no run has.
  findings(const grid& cells, std::vector<cell_result> results, std::vector<std::string> metrics);

  /// Means and deviations over the seeds, in Markdown, and why any cell is missing from them.
  std::string table() const;

  /// Throws `config::error` if `write_csv` could not write there, or would replace a user's file.
  static void check_folder(const std::filesystem::path& folder);

  /// results.csv, table.csv and curves.csv.
  void write_csv(const std::filesystem::path& folder) const;

private:
  using row = std::vector<std::string>;

  std::span<const cell_result> repeats_from(size_t cell) const;
  row axis_names() const;
  row without_seed(row names) const;
  std::string entry(size_t cell, const std::string& metric) const;
  std::string reasons() const;
  void write_results(const std::filesystem::path& file) const;
  void write_means(const std::filesystem::path& file) const;
  void write_curves(const std::filesystem::path& file) const;

  const grid& grid_;
  std::vector<cell_result> results_;
  std::vector<std::string> metrics_;
};

} // namespace starling::sweep
