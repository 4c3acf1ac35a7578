#include <set>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/config/document.hpp>
#include <starling/config/text.hpp>
#include <starling/tools/sweep/grid.hpp>

namespace starling::sweep {
namespace {

constexpr std::string_view seed_key = "run.seed";

std::vector<std::string_view> split_values(std::string_view text) {
  std::vector<std::string_view> values;
  int depth = 0;
  char quote = 0;
  size_t begin = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char next = text[at];
    if (quote == '"' && next == '\\')
      ++at;
    else if (quote != 0)
      quote = next == quote ? '\0' : quote;
    else if (next == '"' || next == '\'')
      quote = next;
    else if (next == '[' || next == '{')
      ++depth;
    else if (next == ']' || next == '}')
      --depth;
    else if (next == ',' && depth == 0)
      values.push_back(text.substr(0, at).substr(std::exchange(begin, at + 1)));
  }
  values.push_back(text.substr(begin));
  return values;
}

std::string require_name(const config::section& keys) {
  auto name = keys.find("name", config::any_text{});
  if (!keys.has("name"))
    keys.refuse("name", "is missing; give one for the table");
  return name.value_or("");
}

void check_distinct(const auto& items, std::string_view what) {
  std::set<std::string_view> seen;
  for (const auto& item : items)
    if (!seen.insert(item.name).second)
      throw config::error(
          fmt::format("{} has `{}` twice; keep one", what, config::printable(item.name)));
}

} // namespace

axis axis_over(std::string_view text) {
  const size_t equals = text.find('=');
  axis result{.name = config::lower_case(config::trimmed(text.substr(0, equals)))};
  if (equals == text.npos || result.name.empty() || equals + 1 == text.size())
    throw config::error(fmt::format("--over {}: expected KEY=A,B, such as optimizer.lr=0.1,0.01",
                                    config::printable(text, 80)));
  for (const auto part : split_values(text.substr(equals + 1))) {
    const auto value = config::trimmed(part);
    result.points.push_back({.name = std::string(value.empty() ? "unset" : value),
                             .assignments = {fmt::format("{}={}", result.name, value)}});
  }
  return result;
}

std::vector<axis> read_axes(const std::filesystem::path& file) {
  auto keys = config::document::read(file);
  std::vector<axis> axes;
  for (const auto& table : keys.tables("axis")) {
    auto& next = axes.emplace_back(axis{.name = require_name(table)});
    for (const auto& item : keys.tables(table.path_of("case")))
      next.points.push_back(
          {require_name(item), item.get("set", config::list_of<config::any_text>{}, {})});
    if (next.points.empty())
      table.refuse("case", R"(is missing; add case = [{name = "...", set = ["KEY=VALUE"]}])");
  }
  if (axes.empty())
    keys.refuse("axis", "is missing; add an [[axis]] table for each thing that varies");
  keys.check();
  return axes;
}

grid::grid(std::vector<axis> axes) : axes_(std::move(axes)) {
  check_distinct(axes_, "the grid");
  std::ranges::stable_partition(axes_, [](const axis& next) { return next.name != seed_key; });
  for (const auto& next : axes_) {
    check_distinct(next.points, config::printable(next.name));
    size_ *= next.points.size();
    if (size_ > cells_max)
      throw config::error(fmt::format("the grid has over {} cells; sweep it in parts", cells_max));
  }
}

bool grid::has_seeds() const {
  return !axes_.empty() && axes_.back().name == seed_key;
}

std::vector<const axis::point*> grid::points_of(size_t cell) const {
  std::vector<const axis::point*> points(axes_.size());
  for (size_t index = axes_.size(); index-- > 0; cell /= axes_[index].points.size())
    points[index] = &axes_[index].points[cell % axes_[index].points.size()];
  return points;
}

std::vector<std::string> grid::names_of(size_t cell) const {
  std::vector<std::string> names(axes_.size());
  std::ranges::transform(points_of(cell), names.begin(), &axis::point::name);
  return names;
}

std::vector<std::string> grid::assignments_of(size_t cell) const {
  std::vector<std::string> all;
  for (const auto* point : points_of(cell))
    all.insert(all.end(), point->assignments.begin(), point->assignments.end());
  return all;
}

std::string grid::describe(size_t cell) const {
  auto parts = names_of(cell);
  for (size_t index = 0; index < parts.size(); ++index)
    parts[index] = axes_[index].name + " " + parts[index];
  return parts.empty() ? "the run" : config::printable(fmt::to_string(fmt::join(parts, ", ")));
}

} // namespace starling::sweep
