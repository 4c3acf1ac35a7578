#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include <starling/runtime/report/chart.hpp>

namespace starling::reporting {
namespace {

// The plot within a picture of 360 by 200.
constexpr double plot_left = 48;
constexpr double plot_width = 298;
constexpr double plot_bottom = 164;
constexpr double plot_height = 156;

double x_at(double share) {
  return plot_left + plot_width * share;
}

double y_at(double share) {
  return plot_bottom - plot_height * share;
}

std::string framed(std::string_view title, std::string_view x_name, const axis& x, const axis& y,
                   std::string_view marks) {
  auto html = fmt::format(
      "<figure><figcaption>{0}</figcaption>"
      "<svg class='chart' viewBox='0 0 360 200' role='img' aria-label='{0}'>\n",
      title);
  for (const auto& [share, label] : y.ticks())
    html += fmt::format(
        "<path class='grid' d='M{0} {1:.1f}h{2}'/>"
        "<text class='y' x='{3}' y='{1:.1f}' dy='4'>{4}</text>",
        plot_left, y_at(share), plot_width, plot_left - 6, label);
  for (const auto& [share, label] : x.ticks())
    html += fmt::format(
        "<path class='grid' d='M{0:.1f} {1}v4'/>"
        "<text class='x' x='{0:.1f}' y='{1}' dy='16'>{2}</text>",
        x_at(share), plot_bottom, label);
  return html + fmt::format("<text class='name' x='{}' y='196'>{}</text>\n{}</svg></figure>\n",
                            x_at(0.5), x_name, marks);
}

} // namespace

axis axis::linear(double low, double high, unit in, double step_min) {
  low /= in.size;
  high /= in.size;
  if (high - low <= std::max(std::abs(high) * 1e-4, 1e-290)) {
    const double margin = std::abs(high) < 1e-280 ? 1 : std::abs(high) / 20;
    low -= low == 0 ? 0 : margin;
    high += margin;
  }
  const double rough = std::max((high - low) / 6, step_min);
  double step = std::pow(10, std::floor(std::log10(rough)));
  for (const double factor : {2.0, 2.5, 2.0})
    step *= step < rough ? factor : 1;
  const double first = std::floor(low / step + 1e-9);
  const int count = static_cast<int>(std::ceil(high / step - 1e-9) - first);
  axis result;
  result.low_ = first * step * in.size;
  result.high_ = (first + count) * step * in.size;
  for (int index = 0; index <= count; ++index)
    result.ticks_.push_back({1.0 * index / count, fmt::format("{:.6g}", (first + index) * step)});
  return result;
}

axis axis::logarithmic(double low, double high) {
  auto result = linear(std::log10(low), std::log10(high), {}, 1);
  result.is_logarithmic_ = true;
  for (auto& [share, label] : result.ticks_) {
    const auto power = std::lround(std::lerp(result.low_, result.high_, share));
    label = std::abs(power) < 4 ? figure(std::pow(10, power)) : fmt::format("1e{}", power);
  }
  return result;
}

double axis::share_of(double value) const {
  return ((is_logarithmic_ ? std::log10(value) : value) - low_) / (high_ - low_);
}

std::vector<dot> thinned(std::vector<dot> dots, size_t count_max) {
  if (dots.size() <= count_max)
    return dots;
  std::vector kept{dots.front()};
  const auto inner = std::span(dots).subspan(1, dots.size() - 2);
  const size_t stride = 2 * inner.size() / count_max + 1;
  for (size_t start = 0; start < inner.size(); start += stride) {
    const auto group = inner.subspan(start, std::min(stride, inner.size() - start));
    const auto [least, most] = std::ranges::minmax_element(group, {}, &dot::y);
    kept.push_back(*std::min(least, most));
    kept.push_back(*std::max(least, most));
  }
  kept.push_back(dots.back());
  return kept;
}

std::string classes_of_run(size_t position) {
  return fmt::format("hue{} dash{}", position % 8, position / 8 % 3);
}

std::string line_chart(const chart_labels& labels, std::span<const curve> curves) {
  dot low{0, HUGE_VAL};
  dot high{0, -HUGE_VAL};
  size_t count = 0;
  for (const auto& next : curves) {
    count += next.dots.size();
    for (const auto [x, y] : next.dots) {
      low = {std::min(low.x, x), std::min(low.y, y)};
      high = {std::max(high.x, x), std::max(high.y, y)};
    }
  }
  if (count == 0)
    return "";
  const bool is_wide = labels.y_unit.name.empty() && low.y > 0 && high.y > 100 * low.y;
  const auto x_unit = labels.x_unit(high.x);
  const auto x = axis::linear(low.x, high.x, x_unit);
  const auto y =
      is_wide ? axis::logarithmic(low.y, high.y) : axis::linear(low.y, high.y, labels.y_unit);
  std::string marks;
  for (size_t position = 0; position < curves.size(); ++position) {
    const auto& [name, dots] = curves[position];
    std::string points;
    std::string circles;
    for (const auto& next : dots) {
      const dot at{x_at(x.share_of(next.x)), y_at(y.share_of(next.y))};
      points += fmt::format("{:.1f},{:.1f} ", at.x, at.y);
      if (&next == &dots.back() || (dots.size() <= 40 && count <= 200))
        circles +=
            fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='2'><title>{} at {}</title></circle>",
                        at.x, at.y, figure(next.y, labels.y_unit), figure(next.x, x_unit));
    }
    if (!dots.empty())
      marks += fmt::format("<g class='{}'><title>{}</title><polyline points='{}'/>{}</g>\n",
                           classes_of_run(position), name, points, circles);
  }
  return framed(labels.title, fmt::format("{} ({})", labels.x_name, x_unit.name), x, y, marks);
}

std::string staleness_chart(std::span<const double> counts) {
  constexpr size_t bars_max = 60;
  const size_t width = (counts.size() + bars_max - 1) / bars_max;
  std::vector<double> bars;
  for (size_t first = 0; first < counts.size(); first += width) {
    const auto group = counts.subspan(first, std::min(width, counts.size() - first));
    bars.push_back(std::min(std::accumulate(group.begin(), group.end(), 0.0), 1e300));
  }
  if (bars.empty() || std::ranges::max(bars) == 0)
    return "";
  const auto x = axis::linear(0, std::max(static_cast<double>(counts.size() - 1), 4.0), {}, 1);
  const auto y = axis::linear(0, std::ranges::max(bars), {}, 1);
  const double pitch = plot_width * x.share_of(static_cast<double>(width));
  const double thickness = std::min(0.85 * pitch, 10.0); // The first must clear the labels.
  std::string marks;
  for (size_t bar = 0; bar < bars.size(); ++bar) {
    if (bars[bar] == 0)
      continue;
    const size_t first = bar * width;
    const size_t last = std::min(first + width, counts.size()) - 1;
    const double height = std::max(plot_height * y.share_of(bars[bar]), 1.0);
    marks += fmt::format(
        "<rect class='bar' x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}'>"
        "<title>τ = {}{}: {}</title></rect>\n",
        x_at(x.share_of(static_cast<double>(first + last) / 2)) - thickness / 2,
        plot_bottom - height, thickness, height, first,
        last > first ? fmt::format(" to {}", last) : "", figure(bars[bar]));
  }
  return framed("Accepted gradients by staleness", "staleness τ (updates)", x, y, marks);
}

} // namespace starling::reporting
