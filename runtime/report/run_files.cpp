#include <algorithm>
#include <fstream>
#include <sstream>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/config/toml_syntax.hpp>
#include <starling/runtime/report/markup.hpp>
#include <starling/runtime/report/run_files.hpp>

namespace starling::reporting {
namespace {

using nlohmann::json; // Not ordered_json, which takes quadratic time to read many actors.
using actor_records = std::map<std::string, actor_record>;

/// Of those that the summary has dropped. An open run has no end of them.
constexpr size_t former_actors_max = 1024;

const json& field_of(const json& object, const char* key) {
  static const json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

/// Clamps the number, so that sums and differences stay finite.
double number_of(const json& value) {
  return value.is_number() ? std::clamp(value.get<double>(), -1e300, 1e300) : NAN;
}

double number_at(const json& object, const char* key) {
  return number_of(field_of(object, key));
}

std::string text_at(const json& object, const char* key) {
  const auto& value = field_of(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

std::ifstream opened(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream)
    throw config::error(
        fmt::format("{}: cannot be read; check its permissions", config::printable(file.string())));
  return stream;
}

std::string content_of(const std::filesystem::path& file) {
  std::ostringstream text;
  text << opened(file).rdbuf();
  return as_utf8(text.view());
}

/// Reads metrics.jsonl a line at a time.
class metrics_reader {
public:
  /// `actors` has those of the summary, if there is one.
  metrics_reader(run_files& run, actor_records& actors)
      : run_(run),
        actors_(actors),
        actors_max_(actors.empty() ? SIZE_MAX : actors.size() + former_actors_max) {}

  void read(std::ifstream stream) {
    for (std::string text; std::getline(stream, text);) {
      const auto line = json::parse(as_utf8(text), nullptr, false);
      if (line.contains("event"))
        add_event(line);
      else if (line.is_object())
        add_numbers(line);
      else if (!stream.eof() && text.size() > 1) // A last line may be half written.
        ++run_.lines_skipped;
    }
    for (size_t metric = 0; metric < metric_names.size(); ++metric) {
      auto& samples = run_.samples.at(metric);
      if (samples.empty()) {
        samples = std::move(from_loops_.at(metric));
        for (auto& next : samples)
          next.bytes = bytes_at(next.step);
      }
      run_.finals.at(metric) = samples.empty() ? NAN : samples.back().value;
    }
    for (auto& [actor, item] : events_)
      actor->events.push_back(std::move(item));
  }

private:
  void add_numbers(const json& line) {
    const double step = number_at(line, "step");
    const double seconds = number_at(line, "seconds");
    const double up = number_at(line, "bytes_up");
    const double down = number_at(line, "bytes_down");
    const double bytes = up + std::fmax(down, 0);
    const bool is_measurement = !line.contains("actor");
    for (size_t metric = 0; metric < metric_names.size(); ++metric)
      if (const double value = number_at(line, metric_names.at(metric)); !std::isnan(value))
        (is_measurement ? run_.samples : from_loops_)
            .at(metric)
            .push_back({step, seconds, bytes, value});
    run_.latest_seconds = std::fmax(run_.latest_seconds, seconds);
    if (!is_measurement || !(step > 0))
      return;
    std::tie(run_.steps, run_.seconds, run_.bytes_up, run_.bytes_down) =
        std::tie(step, seconds, up, down);
    early_events_ = 0;
    while (traffic_.back().first >= step)
      traffic_.pop_back();
    if (!std::isnan(bytes))
      traffic_.emplace_back(step, bytes);
  }

  void add_event(const json& line) {
    const double seconds = std::fmax(number_at(line, "seconds"), 0);
    const auto kind = text_at(line, "event");
    const auto actor = text_at(line, "actor");
    if (actors_.size() >= actors_max_ && !actors_.contains(actor))
      return;
    const bool is_early = seconds < run_.latest_seconds;
    const bool follows_early = seconds == run_.latest_seconds && early_events_ > 0;
    early_events_ = is_early || follows_early ? early_events_ + 1 : 0;
    run_.latest_seconds = std::max(run_.latest_seconds, seconds);
    events_.push_back({&actors_[actor],
                       {seconds, kind, text_at(line, "text"), text_at(line, "fault"),
                        line.contains("duration"), line.contains("witness")}});
    if (const auto former = text_at(line, "replaced"); !former.empty()) {
      events_.push_back({&actors_[former], {seconds, "replaced", "is replaced by " + actor}});
      early_events_ += early_events_ > 0 ? 1 : 0;
    }
    if (kind == "started" && early_events_ > 0)
      rewind_to(seconds);
  }

  /// A resumed run counts on from its checkpoint, so what happened after that is undone.
  void rewind_to(double seconds) {
    const auto first = events_.end() - static_cast<ptrdiff_t>(std::exchange(early_events_, 0));
    for (auto next = first; next != events_.end(); ++next)
      next->second.seconds = seconds;
    auto undone = first;
    while (undone != events_.begin() && std::prev(undone)->second.seconds > seconds)
      --undone;
    events_.erase(undone, first);
    run_.latest_seconds = seconds;
    run_.resumed_at.erase(run_.resumed_at.upper_bound(seconds), run_.resumed_at.end());
    run_.resumed_at.insert(seconds);
  }

  /// Interpolates between the measurements on either side of the step.
  double bytes_at(double step) const {
    const auto after =
        std::ranges::lower_bound(traffic_, step, {}, &std::pair<double, double>::first);
    if (after == traffic_.end() || traffic_.size() == 1 || !(step >= 0))
      return NAN;
    if (after == traffic_.begin())
      return 0;
    const auto [step_before, bytes_before] = *std::prev(after);
    return std::lerp(bytes_before, after->second,
                     (step - step_before) / (after->first - step_before));
  }

  run_files& run_;
  actor_records& actors_;
  size_t actors_max_;
  decltype(run_files::samples) from_loops_;
  std::vector<std::pair<double, double>> traffic_{{0, 0}}; ///< Bytes by step.
  std::vector<std::pair<actor_record*, logged_event>> events_;
  size_t early_events_ = 0; ///< How many of the last events lie before the time already reached.
};

void read_actor(const json& own, actor_record& actor) {
  actor.state = text_at(own, "state");
  actor.steps = number_at(own, "steps");
  actor.rejected = NAN;
  for (const auto& count : field_of(own, "rejected"))
    actor.rejected = std::fmax(actor.rejected, 0) + number_of(count);
  actor.staleness_mean = number_at(field_of(own, "staleness"), "mean");
  actor.staleness_max = number_at(field_of(own, "staleness"), "max");
  actor.suspicion = number_at(own, "suspicion");
  actor.test_accuracy = number_at(own, "test_accuracy");
}

void read_summary(const std::filesystem::path& file, run_files& run, actor_records& actors) {
  const auto summary = json::parse(content_of(file), nullptr, false);
  if (!summary.is_object())
    throw config::error(
        fmt::format("{}: is not a JSON object; restore it, or remove it to see the metrics alone",
                    config::printable(file.string())));
  run.status = text_at(summary, "status");
  run.error = text_at(summary, "error");
  run.steps = number_at(summary, "steps");
  run.seconds = number_at(summary, "seconds");
  run.latest_seconds = std::fmax(run.latest_seconds, run.seconds);
  run.bytes_up = number_at(summary, "bytes_up");
  run.bytes_down = number_at(summary, "bytes_down");
  for (size_t metric = 0; metric < metric_names.size(); ++metric)
    run.finals.at(metric) = number_at(summary, metric_names.at(metric));
  for (const auto& count : field_of(field_of(summary, "staleness"), "histogram"))
    run.staleness_histogram.push_back(std::fmax(number_of(count), 0));
  if (const auto& all = field_of(summary, "actors"); all.is_object())
    for (const auto& [name, own] : all.items())
      read_actor(own, actors[name]);
}

/// The settings are only compared, so the rest of the page is made even if they cannot be read.
void read_settings(const std::filesystem::path& file, run_files& run) try {
  for (const auto& [key, given] : config::parse_toml(content_of(file), file.filename()))
    if (given.content.as<config::table_mark>() == nullptr &&
        given.content.as<config::table_list_mark>() == nullptr)
      run.settings[key] = config::to_toml(given.content);
} catch (const config::error& flaw) {
  run.settings_error = flaw.what();
}

} // namespace

run_files read_run(const std::filesystem::path& folder) {
  std::error_code ignored;
  const auto has = [&](const char* name) { return is_regular_file(folder / name, ignored); };
  if (!has("summary.json") && !has("metrics.jsonl"))
    throw config::error(
        fmt::format("{}: {}; give the --out folder of a run", config::printable(folder.string()),
                    is_directory(folder, ignored) ? "has neither summary.json nor metrics.jsonl"
                                                  : "is not a folder"));
  run_files run;
  actor_records actors;
  if (run_files unused; has("summary.json"))
    read_summary(folder / "summary.json", unused, actors);
  if (has("metrics.jsonl"))
    metrics_reader(run, actors).read(opened(folder / "metrics.jsonl"));
  if (has("summary.json"))
    read_summary(folder / "summary.json", run, actors);
  if (has("cluster.toml"))
    read_settings(folder / "cluster.toml", run);
  for (auto& [name, actor] : actors) {
    actor.name = name;
    std::ranges::stable_sort(actor.events, {}, &logged_event::seconds);
    run.actors.push_back(std::move(actor));
  }
  // The shorter name first, so that worker-2 comes before worker-10.
  std::ranges::stable_sort(run.actors, {}, [](const actor_record& actor) {
    return std::pair(std::string_view(actor.name).substr(0, actor.name.find('-')),
                     actor.name.size());
  });
  return run;
}

} // namespace starling::reporting
