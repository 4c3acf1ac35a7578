#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace starling::sweep {

struct axis {
  struct point {
    std::string name;
    std::vector<std::string> assignments; ///< As for --set.
  };

  std::string name;
  std::vector<point> points;
};

/// From "KEY=A,B". Commas inside brackets, braces and quotes do not part values.
axis axis_over(std::string_view text);

/// From the [[axis]] tables of a file.
std::vector<axis> read_axes(const std::filesystem::path& file);

/// Every combination of one point from each axis is a cell. The last axis changes fastest.
class grid {
public:
  static constexpr size_t cells_max = 100'000;

  /// An axis over run.seed goes last: its cells are repeats of one experiment. All three of these
  /// functions throw `config::error`.
  explicit grid(std::vector<axis> axes);

  const std::vector<axis>& axes() const { return axes_; }
  size_t size() const { return size_; }
  bool has_seeds() const;
  /// So many cells in a row differ only in their seed.
  size_t repeats() const { return has_seeds() ? axes_.back().points.size() : 1; }

  /// One for each axis.
  std::vector<std::string> names_of(size_t cell) const;
  std::vector<std::string> assignments_of(size_t cell) const;
  /// Such as "aggregation.rule krum, run.seed 2".
  std::string describe(size_t cell) const;

private:
  std::vector<const axis::point*> points_of(size_t cell) const;

  std::vector<axis> axes_;
  size_t size_ = 1;
};

} // namespace starling::sweep
