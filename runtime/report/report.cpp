#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/runtime/report/chart.hpp>
#include <starling/runtime/report/report.hpp>
#include <starling/runtime/report/style.hpp>
#include <starling/runtime/report/timeline.hpp>

namespace starling::reporting {
namespace {

// These keep the page under about 1 MB. All but the first are shared among the runs.
constexpr size_t detailed_runs_max = 12;
constexpr size_t chart_dots_max = 3000;
constexpr size_t actors_max = 192;
constexpr size_t timeline_bytes_max = 450'000;

constexpr unit percentage{0.01, "%"};

/// Rows of escaped cells, of which the first is the head.
using cells = std::vector<std::vector<std::string>>;

/// Leaves out the columns that hold only dashes.
std::string table_of(const cells& rows) {
  std::vector<bool> is_known(rows[0].size());
  for (const auto& row : std::span(rows).subspan(1))
    for (size_t column = 0; column < row.size(); ++column)
      is_known[column] = is_known[column] || row[column] != figure(NAN);
  std::string html = "<div class='table'><table>\n";
  for (const auto& row : rows) {
    html += "<tr>";
    for (size_t column = 0; column < row.size(); ++column)
      if (is_known[column])
        html += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", row[column]);
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

/// The folders' own names, or their paths as given where those are the same.
std::vector<std::string> names_of(std::span<const std::filesystem::path> folders) {
  std::vector<std::string> names;
  for (const auto& folder : folders) {
    std::error_code ignored;
    names.push_back((absolute(folder, ignored) / "").lexically_normal().parent_path().filename());
  }
  const std::multiset<std::string> all(names.begin(), names.end());
  for (size_t position = 0; position < names.size(); ++position) {
    constexpr size_t length_max = 100;
    auto name = all.count(names[position]) == 1 ? names[position] : folders[position].string();
    if (name.size() > length_max) // Paths differ at their ends.
      name.replace(0, name.size() - length_max, "...");
    names[position] = escaped(name);
  }
  return names;
}

/// Where x goes back, the run was resumed, and what it had done beyond that point is dropped.
std::vector<dot> dots_of(std::span<const sample> samples, double sample::* x) {
  std::vector<dot> dots;
  for (const auto& next : samples) {
    if (!(next.*x >= 0))
      continue;
    while (!dots.empty() && dots.back().x > next.*x)
      dots.pop_back();
    dots.push_back({next.*x, next.value});
  }
  return dots;
}

/// Takes one run at a time, and keeps only what it will show.
class page {
public:
  explicit page(size_t runs) : runs_(runs) {}

  void add(const std::string& name, const run_files& run) {
    const size_t position = keys_.size();
    keys_.push_back(fmt::format("<span class='{}'>{}</span>", classes_of_run(position), name));
    const auto bytes = [](double count) { return figure(count, byte_unit(count)); };
    headline_.push_back({keys_.back(), escaped(run.status, 20), figure(run.steps),
                         figure(run.seconds, time_unit(run.seconds)),
                         figure(run.finals[0], percentage), figure(run.finals[1]),
                         figure(run.finals[2]), bytes(run.bytes_up), bytes(run.bytes_down)});
    if (!run.error.empty())
      notices_ +=
          fmt::format("<p class='error'><b>{}</b>: {}</p>\n", name, escaped(run.error, 600));
    if (run.lines_skipped > 0)
      notices_ += small_print(fmt::format(
          "{}: lines of metrics.jsonl that are not JSON objects: {}.", name, run.lines_skipped));
    if (!run.settings_error.empty())
      notices_ += small_print(fmt::format("{}: its settings are left out: {}.", name,
                                          escaped(run.settings_error, 300)));
    for (const auto& [key, value] : run.settings)
      settings_.try_emplace(key, runs_, figure(NAN)).first->second[position] = value;
    const size_t dots_max = std::clamp<size_t>(chart_dots_max / runs_, 10, 600);
    for (size_t metric = 0; metric < metric_names.size(); ++metric) {
      const auto& samples = run.samples.at(metric);
      by_time_.at(metric).push_back({name, thinned(dots_of(samples, &sample::seconds), dots_max)});
      by_bytes_.at(metric).push_back({name, thinned(dots_of(samples, &sample::bytes), dots_max)});
    }
    if (position < detailed_runs_max)
      add_details(run);
  }

  std::string body() const {
    auto html = table_of(headline_) + notices_ + differences() + charts() + details_;
    if (runs_ > detailed_runs_max)
      html +=
          small_print(fmt::format("The actors of {} more runs are left out: see their own pages.",
                                  runs_ - detailed_runs_max));
    return html;
  }

private:
  void add_details(const run_files& run) {
    const size_t shares = std::min(runs_, detailed_runs_max);
    const auto actors = notable_actors(run, std::min<size_t>(actors_max / shares, 64));
    cells rows{{"Actor", "State", "Steps", "Rejected", "Mean staleness", "Max staleness",
                "Suspicion", "Test accuracy"}};
    for (const auto* actor : actors)
      rows.push_back({escaped(actor->name, 40),
                      actor->state.empty() ? figure(NAN) : escaped(actor->state, 20),
                      figure(actor->steps), figure(actor->rejected), figure(actor->staleness_mean),
                      figure(actor->staleness_max), figure(actor->suspicion),
                      figure(actor->test_accuracy, percentage)});
    details_ += fmt::format("<section class='{}'><h2>{}</h2>\n{}", classes_of_run(keys_.size() - 1),
                            runs_ > 1 ? keys_.back() : "Actors",
                            timeline(run, actors, timeline_bytes_max / shares));
    if (actors.size() < run.actors.size())
      details_ += small_print(fmt::format("{} of {} actors are left out, the least troubled first.",
                                          run.actors.size() - actors.size(), run.actors.size()));
    const auto histogram = staleness_chart(run.staleness_histogram);
    details_ += fmt::format(
        "<div class='details'>{}{}</div></section>\n", actors.empty() ? "" : table_of(rows),
        histogram.empty()
            ? small_print("No staleness histogram: no summary counts gradients that a "
                          "server accepted.")
            : histogram);
  }

  std::string differences() const {
    const size_t rows_max = std::clamp<size_t>(1000 / std::max<size_t>(runs_, 1), 4, 60);
    // A key that some runs lack mostly follows from another, such as a `kind`, so it is folded
    // away.
    cells shared{{"Key"}};
    shared[0].insert(shared[0].end(), keys_.begin(), keys_.end());
    auto partial = shared;
    size_t left_out = 0;
    for (const auto& [key, values] : settings_) {
      if (std::ranges::count(values, values[0]) == std::ssize(values))
        continue;
      auto& rows = std::ranges::count(values, figure(NAN)) == 0 ? shared : partial;
      if (rows.size() > rows_max) {
        ++left_out;
        continue;
      }
      auto& row = rows.emplace_back(1, escaped(key, 60));
      for (const auto& value : values)
        row.push_back(escaped(value, 60));
    }
    if (shared.size() == 1 && partial.size() == 1)
      return runs_ > 1 && !settings_.empty() ? small_print("The runs have the same settings.") : "";
    auto html = "<h2>Settings that differ</h2>\n" + (shared.size() > 1 ? table_of(shared) : "");
    if (partial.size() > 1)
      html += fmt::format(
          "<details><summary class='remark'>Keys that only some runs have: "
          "{}</summary>{}</details>\n",
          partial.size() - 1, table_of(partial));
    return html + (left_out > 0 ? small_print(fmt::format("{} more keys differ.", left_out)) : "");
  }

  std::string charts() const {
    constexpr std::array titles{"Test accuracy (%)", "Test loss", "Training loss"};
    std::string against_time;
    std::string against_bytes;
    std::string reasons;
    for (size_t metric = 0; metric < titles.size(); ++metric) {
      const auto* title = titles.at(metric);
      const auto in = metric == 0 ? percentage : unit{};
      const auto first = line_chart({title, "time", time_unit, in}, by_time_.at(metric));
      const auto second =
          line_chart({title, "bytes up and down", byte_unit, in}, by_bytes_.at(metric));
      against_time += first;
      against_bytes += second;
      if (first.empty() || second.empty())
        reasons += small_print(fmt::format(
            "No chart of {}{}.", metric_names.at(metric),
            first.empty() ? ": it was not measured" : " against bytes: they were not counted"));
    }
    return fmt::format(
        "<h2>Training</h2>\n<p class='legend'>{}</p>\n<div class='charts'>{}{}{}</div>\n{}",
        fmt::join(keys_, ""), against_time, against_bytes,
        line_chart({"Consensus distance", "time", time_unit}, by_time_.back()), reasons);
  }

  size_t runs_;
  std::vector<std::string> keys_; ///< Each run's name with its colour.
  cells headline_{{"Run", "Status", "Steps", "Time", "Test accuracy", "Test loss", "Training loss",
                   "Bytes up", "Bytes down"}};
  std::map<std::string, std::vector<std::string>> settings_;
  std::array<std::vector<curve>, metric_names.size()> by_time_, by_bytes_;
  std::string notices_, details_;
};

} // namespace
} // namespace starling::reporting

namespace starling {

std::string report_page(std::span<const std::filesystem::path> folders) {
  const auto names = reporting::names_of(folders);
  reporting::page content(folders.size());
  for (size_t position = 0; position < folders.size(); ++position)
    content.add(names[position], reporting::read_run(folders[position]));
  return fmt::format(
      "<!DOCTYPE html>\n<html lang='en'><head><meta charset='utf-8'>\n"
      "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
      "<meta http-equiv='Content-Security-Policy' "
      "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
      "<title>Starling: {0}</title>\n<style>{1}</style></head>\n"
      "<body><h1>Starling: {0}</h1>\n{2}</body></html>\n",
      names.size() == 1 ? names[0] : fmt::format("{} runs", names.size()), reporting::page_style,
      content.body());
}

} // namespace starling
