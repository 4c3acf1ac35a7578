#include <cstring>

#include <fmt/format.h>

#include <starling/actors/server/state_exchange.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

/// From one worker, so that none can fill the disk.
constexpr int remarks_in_tick_max = 10'000;
constexpr int distrusted_remarks_in_tick_max = 100;

bool have_same_bits(const tensor& one, const tensor& other) {
  return one.empty() || std::memcmp(one.data(), other.data(), one.size_bytes()) == 0;
}

bool have_same_bits(const weights& one, const weights& other) {
  return have_same_bits(one.parameters, other.parameters) &&
         have_same_bits(one.buffers.reals, other.buffers.reals) &&
         have_same_bits(one.buffers.integers, other.buffers.integers);
}

} // namespace

server_handover::server_handover(server_core& core)
    : core_(core),
      lacks_first_values_(core.application && !core.application->has_first_values),
      first_(false, flat_sizes::of(core.training.model())) {}

void server_handover::ask_for_first_values(bool repeats) {
  if (!lacks_first_values())
    return;
  auto holders = core_.workers.live_others();
  if (!core_.training.guard().is_on())
    holders.resize(std::ssize(holders) >= core_.workers.needed(false) ? 1 : 0);
  for (const auto holder : holders)
    if (asked_.insert(holder.rank).second || repeats)
      first_.ask(core_.out, holder);
}

std::optional<std::string> server_handover::take(const state_reply& answer) {
  auto values = lacks_first_values() ? first_.take(answer) : std::nullopt;
  if (!values)
    return std::nullopt;
  const int needed = core_.training.guard().votes_needed(core_.workers.needed(false));
  if (!values->parameters.empty()) {
    const auto same = std::ranges::find_if(
        candidates_, [&](const candidate& other) { return have_same_bits(other.values, *values); });
    if (++(same != candidates_.end() ? *same : candidates_.emplace_back(*values)).votes >= needed) {
      values->parameters = values->parameters.to(core_.training.model().parameters.where());
      core_.training.adopt(std::move(*values), 0, 0);
      lacks_first_values_ = false;
      candidates_.clear();
      return std::nullopt;
    }
  }
  int most = 0;
  for (const auto& next : candidates_)
    most = std::max(most, next.votes);
  if (most + core_.workers.size() - first_.answers() >= needed)
    return std::nullopt;
  return fmt::format(
      "workers may lie, so {} must agree on the model's first values, and they do not; call "
      "torch.manual_seed with one seed before each builds its model, or give model.init",
      needed);
}

void server_handover::lend_final_model(const state_request& question) {
  const int worker = question.head.from.rank;
  // Servers that may lie must choose alike, so it is not simply the first to ask.
  if (!final_scorer_ || core_.workers.state(*final_scorer_) == presence::lost)
    final_scorer_ = core_.first_scorer();
  final_.answer(core_.out, question,
                {.step = core_.training.version(),
                 .wants_score = final_scorer_ == worker,
                 .values = core_.training.model()});
}

void server_handover::take(const user_metrics& message) {
  const int limit =
      core_.training.guard().is_on() ? distrusted_remarks_in_tick_max : remarks_in_tick_max;
  auto content = message.content;
  if (!core_.application || content.metrics.size() > metrics_record::metrics_max ||
      ++remarks_in_tick_[message.head.from.rank] > limit)
    return;
  content.step = std::clamp<int64_t>(content.step, 0, core_.training.steps());
  for (auto& next : content.metrics)
    next.name = config::printable(next.name, metric::name_bytes_max);
  core_.host->metrics_logged(message.head.from, std::move(content));
}

} // namespace starling
