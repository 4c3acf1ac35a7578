#include <algorithm>
#include <deque>
#include <tuple>

#include <fmt/format.h>

#include <starling/runtime/report/chart.hpp>
#include <starling/runtime/report/timeline.hpp>

namespace starling::reporting {
namespace {

/// The CSS class of a planned fault, or nothing for any other event.
std::string_view family_of(std::string_view kind) {
  if (kind == "crash" || kind == "freeze" || kind == "partition")
    return "outage";
  if (kind == "slow" || kind == "drop" || kind == "duplicate" || kind == "delay" ||
      kind == "bandwidth")
    return "hindrance";
  return kind == "attack" ? "attack" : "";
}

struct stretch {
  std::string_view kind, text;
  double from, to;
};

/// Turns an actor's events into stretches of time and single moments.
class lane {
public:
  lane(const actor_record& actor, const run_files& run)
      : end_(run.latest_seconds), is_peer_(actor.name.starts_with("peer")) {
    // Peers and the first server are not seen to join.
    if (actor.state != "absent")
      states.push_back({"live", "", 0, end_});
    for (const auto& next : actor.events) {
      add(next);
      was_seen_ |= next.seconds > 0 || family_of(next.kind).empty();
    }
    for (auto& fault : faults) // A resumed run starts its plan afresh.
      if (const auto next = run.resumed_at.upper_bound(fault.from); next != run.resumed_at.end())
        fault.to = std::min(fault.to, *next);
  }

  std::vector<stretch> states, faults;
  std::vector<const logged_event*> moments;

private:
  void add(const logged_event& item) {
    const auto& kind = item.kind;
    if (!family_of(kind).empty()) {
      // `close` ends the first in this queue, so a fault that lasts for good goes to the back.
      auto& open = open_[kind];
      open.insert(item.has_duration ? open.begin() : open.end(), faults.size());
      faults.push_back({kind, item.text, item.seconds, end_});
    } else if (kind == "recovered") {
      close(item.fault.empty() ? oldest_open_fault() : std::string_view(item.fault), item.seconds);
      if (is_rumoured_lost_ && !is_out())
        enter("live", item);
    } else if (kind == "joined" || kind == "started" || kind == "resumed") {
      if (!was_seen_ && kind == "joined")
        states.clear();
      close("crash", item.seconds); // Left open by a run that was then resumed.
      enter("live", item);
    } else if (kind == "replaced") {
      if (states.empty() || states.back().kind != "left")
        enter("lost", item);
    } else if (item.has_witness) {
      add_rumour(item);
    } else if (kind == "lost" || kind == "left" || (kind == "paused" && !is_peer_)) {
      enter(kind, item);
    } else {
      add_moment(item);
    }
  }

  void add_moment(const logged_event& item) {
    if (item.kind == "took_over" || item.kind == "stood_down")
      enter("live", item);
    moments.push_back(&item);
  }

  /// A worker has lost this server. The worker may be the one that is cut off, and no event says
  /// that it has found the server again. So it is believed only during a planned outage.
  void add_rumour(const logged_event& item) {
    if (is_out()) {
      enter("lost", item);
      is_rumoured_lost_ = true;
    } else {
      moments.push_back(&item);
    }
  }

  bool is_out() {
    return !open_["crash"].empty() || !open_["freeze"].empty() || !open_["partition"].empty();
  }

  /// A guess, for a `recovered` event that does not name its fault.
  std::string_view oldest_open_fault() const {
    size_t oldest = faults.size();
    for (const auto& [kind, open] : open_)
      oldest = open.empty() ? oldest : std::min(oldest, open.front());
    return oldest < faults.size() ? faults[oldest].kind : "";
  }

  void close(std::string_view kind, double seconds) {
    if (const auto open = open_.find(kind); open != open_.end() && !open->second.empty()) {
      faults[open->second.front()].to = seconds;
      open->second.pop_front();
    }
  }

  void enter(std::string_view state, const logged_event& cause) {
    is_rumoured_lost_ = false;
    if (!states.empty() && states.back().kind == state)
      return;
    if (!states.empty())
      states.back().to = cause.seconds;
    states.push_back({state, cause.text, cause.seconds, end_});
  }

  double end_;
  bool is_peer_;
  bool was_seen_ = false;
  bool is_rumoured_lost_ = false;
  std::map<std::string_view, std::deque<size_t>> open_; ///< Indices of `faults`, by kind.
};

/// Draws lanes from the top down. Widths are percentages, so text keeps its size in any window.
struct lane_painter {
  unit in;
  axis x;
  size_t lane_bytes_max;
  std::string html;
  int y = 0;
  size_t left_out = 0;

  double percent(double seconds) const { return 100 * x.share_of(seconds); }

  std::string extent_of(const stretch& part) const {
    return fmt::format("x='{:.2f}%' width='{:.2f}%'", percent(part.from),
                       std::max(percent(part.to) - percent(part.from), 0.2));
  }

  std::string tooltip_of(const stretch& part) const {
    return fmt::format("<title>{} from {} to {}\n{}</title>", part.kind, figure(part.from, in),
                       figure(part.to, in), escaped(part.text));
  }

  /// Each of a lane's three sorts of mark has its own share, so that none crowds out the others.
  template <class Item, class Draw>
  void draw_some(const std::vector<Item>& items, Draw draw) {
    const size_t limit = html.size() + lane_bytes_max / 3;
    for (const auto& item : items) {
      if (html.size() < limit)
        html += draw(item);
      else
        ++left_out;
    }
  }

  void draw(std::string_view name, const lane& own) {
    constexpr size_t rows_max = 4;
    html += fmt::format("<g class='lane'><text class='y' x='-8' y='{}'>{}</text>", y + 12,
                        escaped(name, 14));
    draw_some(own.states, [&](const stretch& part) {
      return fmt::format("<rect class='{}' {} y='{}' height='9'>{}</rect>", part.kind,
                         extent_of(part), y + 4, tooltip_of(part));
    });
    std::vector<double> row_ends; // Faults that overlap are stacked.
    draw_some(own.faults, [&](const stretch& part) {
      auto row = std::ranges::find_if(row_ends, [&](double end) { return end <= part.from; });
      if (row == row_ends.end())
        row = row_ends.size() < rows_max ? row_ends.insert(row, 0) : std::prev(row);
      *row = std::max(*row, part.to);
      return fmt::format(
          "<svg class='fault {}' {} y='{}' height='13'>{}<rect width='100%' height='13' rx='2'/>"
          "<text x='4' y='10'>{}</text></svg>",
          family_of(part.kind), extent_of(part), y + 14 + 14 * (row - row_ends.begin()),
          tooltip_of(part), part.kind);
    });
    draw_some(own.moments, [&](const logged_event* item) {
      const bool is_takeover = item->kind == "took_over";
      return fmt::format(
          "<circle class='{}' cx='{:.2f}%' cy='{}' r='{}'><title>{} at {}\n{}</title></circle>",
          is_takeover ? "took_over" : "other", percent(item->seconds), y + 8.5, is_takeover ? 6 : 3,
          escaped(item->kind, 20), figure(item->seconds, in), escaped(item->text));
    });
    html += "</g>\n";
    y += row_ends.empty() ? 18 : 20 + 14 * static_cast<int>(row_ends.size());
  }
};

} // namespace

std::vector<const actor_record*> notable_actors(const run_files& run, size_t count_max) {
  using interest = std::tuple<bool, bool, double, bool>;
  std::vector<std::pair<interest, const actor_record*>> ranked;
  for (const auto& actor : run.actors) {
    bool is_troubled = actor.state == "lost";
    bool has_fault = false;
    for (const auto& next : actor.events) {
      const auto family = family_of(next.kind);
      is_troubled |= next.kind == "lost" || family == "outage" || family == "attack";
      has_fault |= !family.empty();
    }
    ranked.emplace_back(interest(actor.name.starts_with("server"), is_troubled,
                                 std::fmax(actor.suspicion, 0), has_fault),
                        &actor);
  }
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& next) { return next.first; });
  std::vector<const actor_record*> chosen(std::min(ranked.size(), count_max));
  for (size_t index = 0; index < chosen.size(); ++index)
    chosen[index] = ranked[index].second;
  std::ranges::sort(chosen);
  return chosen;
}

std::string timeline(const run_files& run, std::span<const actor_record* const> actors,
                     size_t bytes_max) {
  if (actors.empty() || run.latest_seconds <= 0)
    return small_print("No timeline: no actor has trained.");
  const auto in = time_unit(run.latest_seconds);
  lane_painter painter{in, axis::linear(0, run.latest_seconds, in), bytes_max / actors.size()};
  for (const auto* actor : actors)
    painter.draw(actor->name, lane(*actor, run));
  std::string grid;
  for (const auto& [share, label] : painter.x.ticks())
    grid += fmt::format(
        "<line class='grid' x1='{0:.2f}%' x2='{0:.2f}%' y2='{1}'/>"
        "<text class='x' x='{0:.2f}%' y='{1}' dy='14'>{2} {3}</text>",
        100 * share, painter.y, label, in.name);
  return fmt::format(
      "<div class='timeline'><svg width='100%' height='{}' role='img' aria-label='Timeline'>"
      "{}\n{}</svg></div>\n"
      "<p class='legend'><span class='live'>live</span><span class='paused'>paused</span>"
      "<span class='lost'>lost</span><span class='left'>left</span>"
      "<span class='outage'>planned outage</span><span class='hindrance'>slow or lossy</span>"
      "<span class='attack'>attack</span><span class='took_over'>takeover</span>"
      "<span class='other'>other event</span></p>\n{}",
      painter.y + 20, grid, painter.html,
      painter.left_out == 0
          ? ""
          : small_print(
                fmt::format("{} later marks are left out: see metrics.jsonl.", painter.left_out)));
}

} // namespace starling::reporting
