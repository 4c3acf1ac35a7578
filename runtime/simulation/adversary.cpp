#include <utility>

#include <starling/runtime/simulation/adversary.hpp>

namespace starling {

adversary::adversary(const plan& run, std::function<void(packet)> deliver)
    : known_(run.surface()),
      deliver_(std::move(deliver)),
      attackers_(attackers_in(run.faults)),
      runs_in_rounds_(run.training.make_rule()->runs_in_rounds()) {
  member_set heard;
  for (const auto& next : run.faults) {
    if (next.kind != fault_kind::attack)
      continue;
    if (!next.lie.is_silent())
      heard.insert(next.targets);
    needs_honest_ |= next.lie.needs_honest();
  }
  // Without seats, a faster worker would simply make more of the updates.
  const auto rule = run.training.make_rule();
  if (rule->seats_each_once())
    rushing_ = heard.members();
  if (runs_in_rounds_)
    rows_awaited_ = std::max(
        1, rule->gradients_per_update(run.cluster.workers()) - count_of(role::worker, heard));
}

void adversary::overhear(const packet& message) {
  const auto* row = std::get_if<push>(&message);
  if (!needs_honest_ || row == nullptr || attackers_.contains(row->head.from))
    return;
  auto& scene = scenes_[{row->head.to, row->lane()}];
  scene.honest.insert_or_assign(row->head.from.rank, *row);
  strike_if_informed(scene);
}

void adversary::conspire(push own, std::shared_ptr<const fault> plan) {
  auto& scene = scenes_[{own.head.to, own.lane()}];
  const int attacker = own.head.from.rank;
  plot attempt{.own = std::move(own), .plan = std::move(plan)};
  // If the worker has sent this push again, then it has waited long, and no more honest ones are
  // coming.
  if (const auto before = scene.waiting.extract(attacker);
      before && before.mapped().own.seq == attempt.own.seq) {
    strike(scene, std::move(attempt));
    return;
  }
  scene.waiting.emplace(attacker, std::move(attempt));
  strike_if_informed(scene);
}

std::vector<tensor> adversary::honest_rows(const ambush& scene, int64_t seq) const {
  std::vector<tensor> rows;
  for (const auto& [worker, row] : scene.honest)
    if (!runs_in_rounds_ || row.seq == seq)
      rows.push_back(row.gradient);
  return rows;
}

void adversary::strike_if_informed(ambush& scene) {
  for (auto next = scene.waiting.begin(); next != scene.waiting.end();) {
    const auto current = next++;
    if (std::ssize(honest_rows(scene, current->second.own.seq)) >= rows_awaited_)
      strike(scene, std::move(scene.waiting.extract(current).mapped()));
  }
}

void adversary::strike(ambush& scene, plot attempt) {
  auto& [own, plan] = attempt;
  // Those of one fault all send the same vector, and a search for it is costly.
  auto& [round, forged] = scene.forged[plan.get()];
  if (std::exchange(round, own.seq) != own.seq || !plan->lie.is_collusive())
    forged = forged_gradient(*plan, known_, own, honest_rows(scene, own.seq));
  own.gradient = forged;
  deliver_(std::move(own));
}

} // namespace starling
