#pragma once

#include <span>
#include <string>
#include <vector>

#include <starling/runtime/report/markup.hpp>

namespace starling::reporting {

struct dot {
  double x, y;
};

/// A range that is widened to round numbers, and is never empty.
class axis {
public:
  struct tick {
    double share;
    std::string label;
  };

  static axis linear(double low, double high, unit in = {}, double step_min = 0);
  static axis logarithmic(double low, double high);

  /// From 0 at the low end to 1 at the high end.
  double share_of(double value) const;
  const std::vector<tick>& ticks() const { return ticks_; }

private:
  double low_ = 0, high_ = 1;
  bool is_logarithmic_ = false;
  std::vector<tick> ticks_;
};

/// At most about `count_max` of these, which are in order of x. Peaks and troughs are kept.
std::vector<dot> thinned(std::vector<dot> dots, size_t count_max);

/// The CSS classes that tell the run at this position from the others.
std::string classes_of_run(size_t position);

struct curve {
  std::string name; ///< Escaped.
  std::vector<dot> dots;
};

struct chart_labels {
  std::string_view title, x_name;
  unit (*x_unit)(double);
  unit y_unit;
};

/// A <figure> with a curve for each run, or nothing if none has a dot.
std::string line_chart(const chart_labels& labels, std::span<const curve> curves);

/// A <figure> of the counts by staleness, or nothing if all are zero.
std::string staleness_chart(std::span<const double> counts);

} // namespace starling::reporting
