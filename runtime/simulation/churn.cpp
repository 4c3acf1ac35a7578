#include <algorithm>
#include <cmath>

#include <starling/actors/shell/actor.hpp>
#include <starling/runtime/simulation/churn.hpp>

namespace starling {

churn::churn(virtual_system& clock, const plan& run, const local_actors& actors,
             std::shared_ptr<admission_desk> desk, replacer replace)
    : clock_(clock),
      plan_(run),
      actors_(actors),
      desk_(std::move(desk)),
      replace_(std::move(replace)),
      draws_(run.task.seed, "lifetimes") {
  admissions start;
  for (const auto& group : run.cluster.open_groups) {
    if (!group.first.machine.lifetime)
      continue;
    start.merge({.numbers = {{group.first.group, group.founders()}}});
    uninvited_.insert(group.first.group);
  }
  if (uninvited_.empty())
    return;
  desk_->change([&](auto& contents) {
    for (int rank = 0; rank < (run.gossip ? 1 : run.cluster.servers()); ++rank)
      contents.records[rank].admitted = start;
  });
  for (const auto& spec : run.cluster.nodes)
    if (spec.machine.lifetime)
      await_end(spec);
  clock_.after({}, [this] { poll(); });
}

void churn::await_end(const config::node& spec) {
  const auto lasts = spec.machine.lifetime.value() * -std::log1p(-draws_.uniform());
  clock_.after(std::chrono::ceil<duration>(lasts), [this, spec] { ending_[spec.name] = spec; });
}

void churn::poll() {
  if (const auto news = desk_->take_news()) {
    is_admitting_ = std::ranges::any_of(news->is_admitting, [](auto item) { return item.second; });
    for (const auto& answer : news->answers)
      take(answer);
    // Only listed members restart.
    desk_->change([&](auto& contents) {
      const int listed = plan_.gossip ? plan_.cluster.listed_trainers() : plan_.cluster.servers();
      contents.records.erase(contents.records.lower_bound(listed), contents.records.end());
      contents.is_admitting.erase(contents.is_admitting.lower_bound(listed),
                                  contents.is_admitting.end());
    });
  }
  // A group's name stands for its token.
  for (const auto& group : uninvited_)
    actors_.tell_owners(caf::make_message(admission_order{
        .what = admission_order::kind::invite,
        .id = group,
        .token = {.digest = group, .group = group, .expires = INT64_MAX, .uses = INT64_MAX}}));
  for (const auto& [name, spec] : ending_)
    if (!uninvited_.contains(spec.group))
      actors_.tell_owners(
          caf::make_message(admission_order{.id = name, .token = {.digest = spec.group}}));
  clock_.after(liveness_timing::of(plan_.cluster.network).tick / 4, [this] { poll(); });
}

void churn::take(const admission_answer& answer) {
  uninvited_.erase(answer.id);
  const auto next = plan_.cluster.node_named(answer.node);
  if (!next || !is_admitting_ || !ending_.contains(answer.id))
    return;
  ++joins_;
  // A peer that left in good order would hand in a result, as if the run were over for it.
  replace_(ending_.extract(answer.id).mapped(), *next, plan_.gossip || draws_.below(2) == 0);
  await_end(*next);
}

} // namespace starling
