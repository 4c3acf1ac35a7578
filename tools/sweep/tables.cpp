#include <cmath>
#include <fstream>
#include <map>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/tools/sweep/tables.hpp>

namespace starling::sweep {
namespace {

using text_row = std::vector<std::string>;

constexpr std::array statuses{"finished", "diverged", "refused", "failed"};
constexpr std::array usual_metrics{"test_accuracy", "test_loss", "train_loss", "steps",
                                   "seconds",       "bytes_up",  "bytes_down"};

std::optional<double> number_at(const nlohmann::json& object, std::string_view path) {
  const size_t dot = path.find('.');
  const auto found = object.find(std::string(path.substr(0, dot)));
  if (found == object.end())
    return std::nullopt;
  if (dot != path.npos)
    return number_at(*found, path.substr(dot + 1));
  return found->is_number() ? std::optional(found->get<double>()) : std::nullopt;
}

std::optional<double> metric_of(const cell_result& result, std::string_view metric) {
  return result.status == "finished" ? number_at(result.summary, metric) : std::nullopt;
}

struct spread {
  std::optional<double> mean;
  std::optional<double> deviation; ///< Of the sample, with n − 1.
};

spread spread_of(std::span<const cell_result> repeats, std::string_view metric) {
  std::vector<double> values;
  for (const auto& result : repeats)
    if (const auto value = metric_of(result, metric))
      values.push_back(*value);
  if (values.empty())
    return {};
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values)
    squares += (value - mean) * (value - mean);
  return {mean, count > 1 ? std::optional(std::sqrt(squares / (count - 1))) : std::nullopt};
}

std::string exactly(std::optional<double> number) {
  return number ? fmt::to_string(*number) : "";
}

std::string roughly(double number, std::string_view metric) {
  if (metric == "test_accuracy")
    return fmt::format("{:.1f}", 100 * number);
  return std::abs(number) >= 1000 ? fmt::format("{:.0f}", number) : fmt::format("{:.4g}", number);
}

std::string title_of(const std::string& metric) {
  return metric == "test_accuracy" ? metric + ", %" : metric;
}

/// With `escape` before each of the `special` characters.
std::string escaped(std::string_view text, std::string_view special, char escape) {
  std::string result;
  for (const char next : text) {
    if (special.find(next) != special.npos)
      result += escape;
    result += next;
  }
  return result;
}

/// A spreadsheet would take some texts for formulas.
std::string csv_field(std::string text) {
  if (text.find_first_of("=+-@") == 0 && text.find_first_not_of("+-.0123456789e") != text.npos)
    text.insert(0, "'");
  return text.find_first_of(",\"\r\n") == text.npos ? text : '"' + escaped(text, "\"", '"') + '"';
}

/// The files that have the name of a sweep's table, but lack columns that a sweep always writes.
std::vector<std::filesystem::path> users_tables_in(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found;
  for (const auto& [name, titles] :
       {std::pair{"results.csv", "status,test_accuracy,test_loss,train_loss,steps,seconds,"},
        {"table.csv", "finished,diverged,refused,failed"},
        {"curves.csv", "step,seconds,train_loss,test_loss,test_accuracy"}}) {
    const auto file = folder / name;
    const auto head = head_of_file(file);
    if (is_symlink(file) || (exists(file) && head.find(titles) >= head.find('\n')))
      found.push_back(file);
  }
  return found;
}

void add_line(atomic_file& out, text_row fields) {
  std::ranges::transform(fields, fields.begin(), csv_field);
  out.write(fmt::format("{}\n", fmt::join(fields, ",")));
}

std::string in_markdown(std::vector<text_row> rows) {
  const auto is_character = [](char byte) {
    return (static_cast<unsigned char>(byte) & 0xc0U) != 0x80U;
  };
  std::vector<ptrdiff_t> widths(rows.front().size(), 3);
  for (auto& fields : rows)
    for (size_t column = 0; column < widths.size(); ++column) {
      fields[column] = escaped(config::printable(fields[column]), "|<\\", '\\');
      widths[column] =
          std::max(widths[column], std::ranges::count_if(fields[column], is_character));
    }
  auto& rule = *rows.emplace(rows.begin() + 1);
  for (const auto width : widths)
    rule.emplace_back(width, '-');
  std::string text;
  for (const auto& fields : rows) {
    for (size_t column = 0; column < widths.size(); ++column)
      text += fmt::format("| {:{}} ", fields[column], widths[column]);
    text += "|\n";
  }
  return text;
}

} // namespace

findings::findings(const grid& cells, std::vector<cell_result> results,
                   std::vector<std::string> metrics)
    : grid_(cells), results_(std::move(results)), metrics_(std::move(metrics)) {
  const auto is_known = [&](std::string_view metric) {
    return spread_of(results_, metric).mean.has_value();
  };
  const auto* usual = std::ranges::find_if(usual_metrics, is_known);
  if (metrics_.empty())
    metrics_.emplace_back(usual != usual_metrics.end() ? *usual : usual_metrics.front());
  for (const auto& metric : metrics_)
    if (usual != usual_metrics.end() && !is_known(metric))
      throw config::error(fmt::format(
          "--metric {}: no summary.json has such a number; use one such as {}, and the runs, which "
          "are kept, will not be repeated",
          config::printable(metric, 80), *usual));
}

std::span<const cell_result> findings::repeats_from(size_t cell) const {
  return std::span(results_).subspan(cell, grid_.repeats());
}

findings::row findings::axis_names() const {
  row names(grid_.axes().size());
  std::ranges::transform(grid_.axes(), names.begin(), &axis::name);
  return names;
}

findings::row findings::without_seed(row names) const {
  if (grid_.has_seeds())
    names.pop_back();
  return names;
}

std::string findings::entry(size_t cell, const std::string& metric) const {
  const auto repeats = repeats_from(cell);
  row missing;
  for (const std::string status : std::span(statuses).subspan(1)) {
    const auto count = std::ranges::count(repeats, status, &cell_result::status);
    if (count > 0)
      missing.push_back(count == std::ssize(repeats) ? status
                                                     : fmt::format("{} {}", count, status));
  }
  auto note = fmt::to_string(fmt::join(missing, ", "));
  const auto [mean, deviation] = spread_of(repeats, metric);
  if (!mean)
    return note;
  return roughly(*mean, metric) + (deviation ? " ± " + roughly(*deviation, metric) : "") +
         (note.empty() ? "" : " (" + note + ")");
}

std::string findings::table() const {
  auto titles = without_seed(axis_names());
  // With one metric, the last axis can have the columns.
  const bool is_crossed = metrics_.size() == 1 && titles.size() > 1;
  const auto across = is_crossed ? grid_.axes()[titles.size() - 1] : axis{.points = {{}}};
  const size_t leading = titles.size() - (is_crossed ? 1 : 0);
  titles.resize(leading);
  for (const auto& point : across.points)
    for (const auto& metric : metrics_)
      titles.push_back(is_crossed ? point.name : title_of(metric));
  std::vector<row> rows{titles};
  for (size_t cell = 0; cell < grid_.size();) {
    auto& fields = rows.emplace_back(grid_.names_of(cell));
    fields.resize(leading);
    for (; fields.size() < titles.size(); cell += grid_.repeats())
      for (const auto& metric : metrics_)
        fields.push_back(entry(cell, metric));
  }
  row caption;
  if (is_crossed)
    caption.push_back(title_of(metrics_.front()) + ", by " + config::printable(across.name));
  if (grid_.repeats() > 1)
    caption.push_back(fmt::format("mean ± standard deviation of {} seeds", grid_.repeats()));
  return (caption.empty() ? "" : fmt::format("{}\n\n", fmt::join(caption, ": "))) +
         in_markdown(std::move(rows)) + reasons();
}

std::string findings::reasons() const {
  std::map<std::string, std::vector<size_t>> cells_by_reason;
  for (size_t cell = 0; cell < results_.size(); ++cell)
    if (const auto& result = results_[cell]; !result.is_final())
      cells_by_reason[result.status + ": " + result.reason].push_back(cell);
  std::string text;
  for (const auto& [reason, cells] : cells_by_reason)
    text += fmt::format("- {}{}: {}\n", grid_.describe(cells.front()),
                        cells.size() > 1 ? fmt::format(", and {} more", cells.size() - 1) : "",
                        config::printable(reason, 1000));
  return text.empty() ? text : "\n" + text;
}

void findings::write_results(const std::filesystem::path& file) const {
  row metrics(usual_metrics.begin(), usual_metrics.end());
  for (const auto& metric : metrics_)
    if (std::ranges::count(metrics, metric) == 0)
      metrics.push_back(metric);
  atomic_file out(file);
  auto titles = axis_names();
  titles.emplace_back("status");
  titles.insert(titles.end(), metrics.begin(), metrics.end());
  titles.insert(titles.end(), {"folder", "reason"});
  add_line(out, titles);
  for (size_t cell = 0; const auto& result : results_) {
    auto fields = grid_.names_of(cell++);
    fields.push_back(result.status);
    for (const auto& metric : metrics)
      fields.push_back(exactly(metric_of(result, metric)));
    fields.insert(fields.end(),
                  {result.folder.lexically_relative(file.parent_path()), result.reason});
    add_line(out, fields);
  }
  out.commit();
}

void findings::write_means(const std::filesystem::path& file) const {
  atomic_file out(file);
  auto titles = without_seed(axis_names());
  titles.insert(titles.end(), statuses.begin(), statuses.end());
  for (const auto& metric : metrics_)
    titles.insert(titles.end(), {metric + "_mean", metric + "_std"});
  add_line(out, titles);
  for (size_t cell = 0; cell < grid_.size(); cell += grid_.repeats()) {
    auto fields = without_seed(grid_.names_of(cell));
    for (const auto* status : statuses)
      fields.push_back(
          fmt::to_string(std::ranges::count(repeats_from(cell), status, &cell_result::status)));
    for (const auto& metric : metrics_) {
      const auto [mean, deviation] = spread_of(repeats_from(cell), metric);
      fields.insert(fields.end(), {exactly(mean), exactly(deviation)});
    }
    add_line(out, fields);
  }
  out.commit();
}

void findings::write_curves(const std::filesystem::path& file) const {
  constexpr std::array columns{"step", "seconds", "train_loss", "test_loss", "test_accuracy"};
  atomic_file out(file);
  auto titles = axis_names();
  titles.insert(titles.end(), columns.begin(), columns.end());
  add_line(out, titles);
  for (size_t cell = 0; cell < grid_.size(); ++cell) {
    std::ifstream in(results_[cell].folder / "metrics.jsonl");
    for (std::string text; std::getline(in, text);) {
      const auto line = nlohmann::json::parse(text, nullptr, false);
      const auto has = [&](const char* column) { return line.contains(column); };
      if (std::ranges::none_of(std::span(columns).subspan(2), has))
        continue;
      auto fields = grid_.names_of(cell);
      for (const auto* column : columns)
        fields.push_back(exactly(number_at(line, column)));
      add_line(out, fields);
    }
  }
  out.commit();
}

void findings::check_folder(const std::filesystem::path& folder) {
  require_writable(folder / "");
  for (const auto& file : users_tables_in(folder))
    refuse_to_replace(file);
}

void findings::write_csv(const std::filesystem::path& folder) const {
  for (const auto& file : users_tables_in(folder))
    make_room_for(file);
  write_results(folder / "results.csv");
  write_means(folder / "table.csv");
  write_curves(folder / "curves.csv");
}

} // namespace starling::sweep
