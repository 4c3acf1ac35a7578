#include <nlohmann/json.hpp>

#include <starling/runtime/node/output/summary.hpp>

namespace starling {
namespace {

using nlohmann::ordered_json;

constexpr int64_t histogram_bins_max = 10'000;

template <class T>
ordered_json or_null(const std::optional<T>& value) {
  return value ? ordered_json(*value) : ordered_json();
}

/// A peer's text may not be UTF-8.
std::string text_of(const ordered_json& value, int indent = -1) {
  return value.dump(indent, ' ', false, ordered_json::error_handler_t::replace) + "\n";
}

ordered_json staleness_of(const staleness_statistics& samples, std::optional<int64_t> bound) {
  const auto summary = samples.summarise(bound);
  const auto field = [&](auto member) {
    return summary ? ordered_json((*summary).*member) : ordered_json();
  };
  return {{"count", summary ? summary->count : 0},
          {"mean", field(&staleness_summary::mean)},
          {"std", field(&staleness_summary::deviation)},
          {"median", field(&staleness_summary::median)},
          {"p90", field(&staleness_summary::p90)},
          {"p99", field(&staleness_summary::p99)},
          {"max", field(&staleness_summary::max)},
          {"pct_over_bound", summary ? or_null(summary->pct_over_bound) : ordered_json()}};
}

ordered_json counts_of(const std::map<outcome, int64_t>& rejected) {
  ordered_json counts;
  for (const auto reason : rejections)
    counts[std::string(name_of(reason))] = rejected.contains(reason) ? rejected.at(reason) : 0;
  return counts;
}

/// Null if an application's loop does not count its examples.
ordered_json examples_after(int64_t steps, int64_t examples) {
  return steps > 0 && examples == 0 ? ordered_json() : ordered_json(examples);
}

ordered_json loss_fields(const measurement& point) {
  return {{"train_loss", point.train_loss},
          {"test_loss", point.score ? ordered_json(point.score->loss) : ordered_json()},
          {"test_accuracy", point.score ? or_null(point.score->accuracy) : ordered_json()}};
}

void add_actors(ordered_json& out, const run_result& result) {
  const auto all = result.total();
  const auto& staleness = all.staleness;
  const auto& rejected = all.rejected;
  ordered_json::object_t actors; // Appended to directly: a lookup by name takes linear time.
  const auto servers =
      result.is_known() ? result.server_states : std::map<int, presence>{{0, presence::lost}};
  actors.reserve(result.records.size() + servers.size());
  for (const auto& [rank, state] : servers)
    actors.push_back({to_string(member::server(rank)),
                      {{"state", name_of(state)}, {"steps", nullptr}, {"rejected", nullptr}}});
  for (const auto& [rank, record] : result.records)
    actors.push_back({to_string(member::worker(rank)),
                      {{"state", name_of(result.states.at(rank))},
                       {"steps", record.applied},
                       {"rejected", counts_of(record.rejected)},
                       {"suspicion", or_null(record.suspected.score())},
                       {"staleness", staleness_of(record.staleness, result.staleness_bound)},
                       {"seconds_computing", seconds_in(record.computing)},
                       {"seconds_waiting", seconds_in(record.waiting)}}});
  for (size_t server = 0; server < result.drifts.size(); ++server)
    actors.data()[server].second["drift"] = or_null(result.drifts[server]);
  auto& own = (actors.begin() + (result.is_known() ? result.rank : 0))->second;
  own["steps"] = result.steps;
  own["rejected"] = counts_of(rejected);
  const auto largest = staleness.summarise({}).value_or(staleness_summary{}).max;
  const auto last_bin = std::max(largest, result.staleness_bound.value_or(0));
  out["staleness"] = staleness_of(staleness, result.staleness_bound);
  out["staleness"]["histogram"] = staleness.histogram(std::min(last_bin, histogram_bins_max - 1));
  out["rejected"] = counts_of(rejected);
  out["actors"] = std::move(actors);
}

std::map<outcome, int64_t> rejections_in(const peer_counters& counters) {
  return {{outcome::duplicate, counters.duplicate},
          {outcome::non_finite, counters.non_finite},
          {outcome::malformed, counters.malformed}};
}

void add_peers(ordered_json& out, const run_summary& summary) {
  const auto& result = summary.result;
  std::map<outcome, int64_t> rejected;
  ordered_json::object_t actors;
  actors.reserve(result.states.size());
  for (const auto& [rank, state] : result.states) {
    ordered_json own{{"state", name_of(state)},
                     {"steps", nullptr},
                     {"rejected", nullptr},
                     {"test_accuracy", nullptr}};
    if (const auto found = result.peers.find(rank); found != result.peers.end()) {
      const auto& counters = found->second.counters;
      for (const auto& [reason, count] : rejections_in(counters))
        rejected[reason] += count;
      own.update({{"steps", counters.steps},
                  {"rejected", counts_of(rejections_in(counters))},
                  {"exchanges", counters.exchanges},
                  {"missed", counters.missed},
                  {"bytes", counters.bytes},
                  {"liveness_bytes", counters.liveness_bytes}});
    }
    if (const auto score = summary.peer_scores.find(rank); score != summary.peer_scores.end())
      own.update(
          {{"test_accuracy", or_null(score->second.accuracy)}, {"test_loss", score->second.loss}});
    actors.push_back({to_string(member::peer(rank)), std::move(own)});
  }
  out["merged_peers"] = result.merged ? result.merged->peers : 0;
  out["consensus_distance"] = or_null(summary.last.consensus_distance);
  out["staleness"] = staleness_of({}, {});
  out["staleness"]["histogram"] = ordered_json::array();
  out["rejected"] = counts_of(rejected);
  out["actors"] = std::move(actors);
}

void add_devices(ordered_json& actors, const run_summary& summary) {
  for (auto& [name, own] : actors.get_ref<ordered_json::object_t&>()) {
    if (const auto home = summary.nodes.find(name); home != summary.nodes.end())
      own["node"] = home->second;
    const auto found = summary.devices.find(name);
    own["device"] =
        found == summary.devices.end() ? ordered_json() : ordered_json(found->second.name);
    if (found != summary.devices.end() && !found->second.reason.empty())
      own["device_reason"] = found->second.reason;
  }
}

} // namespace

std::string to_json(const run_summary& summary, const std::optional<std::string>& id) {
  const auto& result = summary.result;
  ordered_json out{{"status", name_of(result.end.status)}};
  if (result.end.status == run_status::failed)
    out.update({{"error", result.end.reason}, {"diverged", result.end.has_diverged}});
  const bool is_known = result.is_known();
  out["steps"] = is_known ? ordered_json(result.steps) : ordered_json();
  out["examples"] = is_known ? examples_after(result.steps, result.examples) : ordered_json();
  out["seconds"] = result.steps > 0 ? ordered_json(seconds_in(summary.last.time)) : ordered_json();
  out.update(loss_fields(summary.last));
  out["run_id"] = or_null(id);
  out["model_sha256"] = or_null(summary.model_sha256);
  out["trace_sha256"] = or_null(summary.trace_sha256);
  out["bytes_up"] = is_known ? ordered_json(result.bytes_up) : ordered_json();
  out["bytes_down"] = is_known ? ordered_json(result.bytes_down) : ordered_json();
  if (result.peers.empty())
    add_actors(out, result);
  else
    add_peers(out, summary);
  add_devices(out["actors"], summary);
  return text_of(out, 2);
}

std::string to_json(const measurement& point) {
  ordered_json out{{"step", point.step},
                   {"seconds", seconds_in(point.time)},
                   {"examples", examples_after(point.step, point.examples)},
                   {"lr", or_null(point.lr)},
                   {"bytes_up", point.bytes_up},
                   {"bytes_down", point.bytes_down}};
  const auto losses = loss_fields(point);
  for (const auto& [name, value] : losses.items())
    if (!value.is_null())
      out[name] = value;
  if (point.consensus_distance)
    out["consensus_distance"] = *point.consensus_distance;
  return text_of(out);
}

std::string to_json(const timed_event& item) {
  const auto& news = item.news;
  ordered_json out{{"step", item.when.step},
                   {"seconds", seconds_in(item.when.time)},
                   {"event", name_of(news)},
                   {"actor", to_string(news.subject)},
                   {"text", news.text}};
  if (news.planned)
    out["fault"] = name_of(news.planned->kind);
  if (news.planned && news.planned->lasts)
    out["duration"] = seconds_in(*news.planned->lasts);
  if (news.replaced)
    out["replaced"] = to_string(*news.replaced);
  if (news.witness)
    out["witness"] = to_string(*news.witness);
  return text_of(out);
}

std::string to_json(const timed_metrics& item) {
  ordered_json out{{"step", item.content.step},
                   {"seconds", seconds_in(item.time)},
                   {"actor", to_string(item.who)}};
  for (const auto& [name, number] : item.content.metrics)
    if (name != "event")
      out.emplace(name, number);
  return text_of(out);
}

std::string to_json(const timed_push& item) {
  return text_of({{"step", item.when.step},
                  {"seconds", seconds_in(item.when.time)},
                  {"actor", to_string(member::worker(item.record.worker))},
                  {"seq", item.record.seq},
                  {"staleness", item.record.staleness},
                  {"verdict", name_of(item.record.result)}});
}

} // namespace starling
