#include <bit>

#include <fmt/format.h>

#include <starling/actors/server/settings_check.hpp>

namespace starling {
namespace {

/// Two machines may round a schedule's cosine differently.
bool are_alike(const group_settings& one, const group_settings& other) {
  using numbers = std::array<double, sizeof(group_settings) / sizeof(double)>;
  return std::ranges::equal(std::bit_cast<numbers>(one), std::bit_cast<numbers>(other),
                            [](double a, double b) { return std::abs(a - b) <= 1e-6 * a + 1e-12; });
}

} // namespace

void settings_check::note_arrival(member worker) {
  accounts_[worker] = {.arrived_at = training_.progress()};
}

void settings_check::forget(member worker) {
  accounts_.erase(worker);
  if (last_ == worker)
    last_.reset();
}

std::optional<settings_check::conflict> settings_check::examine(const push& message) {
  const auto& given = training_.given();
  if (!message.loop || message.loop->is_idle || training_.aggregation().is_on() ||
      (given.parts.groups == 0 && given.site != update_site::replicas))
    return std::nullopt;
  const auto worker = message.head.from;
  auto& own = accounts_[worker];
  own.first_digest = message.loop->settings_digest;
  own.round = message.seq;
  const bool is_replica = given.site == update_site::replicas;
  own.groups =
      is_replica
          ? std::vector{group_settings{.lr = message.loop->lr}}
          : step_settings::decode(message.settings, given.parts).value_or(step_settings{}).groups;
  const auto other = last_.value_or(worker);
  const auto& theirs = accounts_[other];
  std::string reason;
  if (theirs.first_digest && theirs.first_digest != own.first_digest && members_.is_live(other))
    reason =
        "were made with different settings, such as the learning rate; give all workers the "
        "same";
  // Under a server's step, a worker that sits out rounds does not step its scheduler in them.
  else if ((is_replica || training_.asks_all_each_round()) && theirs.round == own.round &&
           !std::ranges::equal(own.groups, theirs.groups, are_alike))
    reason = fmt::format(
        "have different settings at step {}, such as the learning rate; {}", training_.progress(),
        is_replica
            ? "compute it from worker.steps, since a loop's own count begins again at a restart, "
              "pass its scheduler as scheduler=, and give that the same numbers on all workers"
            : "change them alike on all workers, or use starling.attach");
  if (reason.empty()) {
    last_ = worker;
    return std::nullopt;
  }
  conflict found{.reason = fmt::format("the optimizers of {} and {} {}", to_string(other),
                                       to_string(worker), reason)};
  if (own.arrived_at != theirs.arrived_at) {
    found.newcomer = own.arrived_at > theirs.arrived_at ? worker : other;
    last_ = found.newcomer == worker ? other : worker;
  }
  return found;
}

} // namespace starling
