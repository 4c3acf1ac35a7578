#include <bit>
#include <utility>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/serialization.hpp>
#include <starling/actors/protocol/transfer.hpp>

namespace starling {
namespace {

/// A transfer of this size is acknowledged at once, so that its sender can free it. Smaller ones
/// wait for the next tick, which saves a message in each step.
constexpr size_t acknowledged_at_once_bytes = size_t{1} << 20U;

/// The ticks of the link and of its two ends are not in step, so one could pass without news.
constexpr int moving_ticks_max = 3;

/// Over a link that loses a third of all messages, so many copies in a row are hardly ever lost.
constexpr int64_t attempts_max = 10;

/// More than the protocol has. The sender chooses the lane, and may lie.
constexpr size_t lanes_max = 64;

bool is_in_order(const packet& message) {
  return type_of(message).how == delivery::in_order;
}

} // namespace

// -- Sending --------------------------------------------------------------------------------------

void channel::post(packet& message) {
  auto& open = outgoing_.open;
  auto& head = head_of(message);
  head.number = ++transfers_;
  if (is_in_order(message)) {
    for (const auto& earlier : open)
      if (is_in_order(earlier.message))
        head.follows = head_of(earlier.message).number;
    outgoing_.last_in_order = head.number;
  }
  // A replacement takes over the age of the transfer that it replaces. Otherwise a receiver that
  // gets none of a quick series would never be asked about it.
  open_transfer next{.message = message, .probes_before = probes_};
  const auto replaced = std::ranges::find_if(open, [&](const open_transfer& earlier) {
    return !is_in_order(message) && earlier.message.index() == message.index() &&
           lane_of(earlier.message) == lane_of(message);
  });
  if (replaced != open.end()) {
    next.ticks = replaced->ticks;
    next.attempts += replaced->attempts;
    open.erase(replaced);
  }
  open.push_back(std::move(next));
}

int64_t channel::unused() const {
  return outgoing_.backlog +
         std::ranges::count_if(outgoing_.open, is_in_order, &open_transfer::message);
}

std::vector<packet> channel::hear(const transfer_status& status) {
  if (status.serial <= incoming_.status_serial)
    return {};
  incoming_.status_serial = status.serial;
  incoming_.is_awaiting = status.awaited != 0 && !has_arrived(status);
  incoming_.attempts = status.attempts;
  if (!incoming_.is_awaiting)
    incoming_.awaiting_ticks = 0;
  has_news_ |= status.awaited != 0 || status.is_stalled;
  hear_receiver(status);

  std::vector<packet> lost;
  bool has_gap = false; // The receiver refuses the `in_order` transfers behind a lost one.
  for (auto& next : outgoing_.open) {
    if (next.probes_before >= std::min(status.probe, probes_) &&
        !(has_gap && is_in_order(next.message)))
      continue;
    has_gap |= is_in_order(next.message);
    next.probes_before = probes_;
    ++next.attempts;
    outgoing_.nudges = 0;
    lost.push_back(next.message);
  }
  return lost;
}

void channel::hear_receiver(const transfer_status& status) {
  const auto closed = std::erase_if(outgoing_.open, [&](const open_transfer& next) {
    const int64_t number = head_of(next.message).number;
    return is_in_order(next.message) ? number <= status.arrived_in_order
                                     : std::ranges::count(status.arrived, number) > 0;
  });
  const int64_t backlog = std::clamp<int64_t>(status.backlog, 0, 2 * gossip::unacked_max);
  if (std::exchange(outgoing_.backlog, backlog) > backlog || closed > 0)
    outgoing_.nudges = 0;
  outgoing_.is_stalled = status.is_stalled;
  outgoing_.unanswered_ticks = 0;
  if (status.is_arriving && !outgoing_.open.empty())
    moving_ticks_ = moving_ticks_max;
}

void channel::nudge() {
  auto& nudges = outgoing_.nudges;
  nudges = outgoing_.open.empty() && outgoing_.backlog == 0 ? 0 : nudges + 1;
  is_probe_due_ |=
      nudges > 1 && (nudges % 16 == 0 || std::has_single_bit(static_cast<uint64_t>(nudges)));
}

// -- Receiving ------------------------------------------------------------------------------------

channel::arrival channel::receive(const packet& message) {
  const auto& head = head_of(message);
  if (incoming_.newest.size() > lanes_max)
    return arrival::out_of_order;
  auto& last = is_in_order(message) ? incoming_.last_in_order
                                    : incoming_.newest[{message.index(), lane_of(message)}];
  has_news_ = true;
  if (head.number <= last)
    return arrival::repeat;
  if (is_in_order(message)) {
    if (head.follows > last || incoming_.backlog >= 2 * gossip::unacked_max)
      return arrival::out_of_order;
    ++incoming_.in_order_count;
  }
  last = head.number;
  incoming_.is_awaiting = false;
  incoming_.awaiting_ticks = 0;
  is_status_due_ |= tensor_bytes(message) >= acknowledged_at_once_bytes;
  return arrival::fresh;
}

void channel::hear(const transfer_probe& probe) {
  incoming_.probe = std::max(incoming_.probe, probe.probe);
  incoming_.ticks_since_probe = 0;
  is_status_due_ = true;
}

void channel::note_progress() {
  has_news_ = incoming_.is_arriving = true;
  incoming_.awaiting_ticks = 0;
  outgoing_.unanswered_ticks = 0; // The answer may be waiting behind these very bytes.
  moving_ticks_ = moving_ticks_max;
}

bool channel::has_arrived(const transfer_status& status) const {
  if (status.is_awaited_in_order)
    return status.awaited <= incoming_.last_in_order;
  return std::ranges::any_of(incoming_.newest,
                             [&](const auto& lane) { return lane.second == status.awaited; });
}

// -- Both -----------------------------------------------------------------------------------------

void channel::tick() {
  moving_ticks_ = std::max(0, moving_ticks_ - 1);
  if (std::exchange(incoming_.is_awaiting, false))
    ++incoming_.awaiting_ticks;
  ++incoming_.ticks_since_probe;
  bool is_overdue = outgoing_.backlog > 0;
  for (auto& next : outgoing_.open)
    is_overdue |= ++next.ticks > 1;
  outgoing_.unanswered_ticks = is_overdue ? outgoing_.unanswered_ticks + 1 : 0;
  is_probe_due_ |= is_overdue;
  is_status_due_ |= has_news_ || is_overdue || is_incoming_stalled();
}

std::optional<transfer_status> channel::take_status() {
  const int64_t used = incoming_.in_order_count - incoming_.backlog;
  const bool has_used_more = std::exchange(incoming_.acknowledged_count, used) != used;
  if (!std::exchange(is_status_due_, false) && !has_used_more)
    return std::nullopt;
  has_news_ = false;
  transfer_status status{.serial = ++statuses_,
                         .arrived_in_order = incoming_.last_in_order,
                         .backlog = incoming_.backlog,
                         .probe = incoming_.probe,
                         .is_arriving = std::exchange(incoming_.is_arriving, false),
                         .is_stalled = is_incoming_stalled()};
  for (const auto& [lane, number] : incoming_.newest)
    status.arrived.push_back(number);
  const auto overdue =
      std::ranges::find_if(outgoing_.open, [](const auto& next) { return next.ticks > 1; });
  if (overdue != outgoing_.open.end()) {
    status.awaited = head_of(overdue->message).number;
    status.is_awaited_in_order = is_in_order(overdue->message);
    status.attempts = overdue->attempts;
  }
  return status;
}

std::optional<transfer_probe> channel::take_probe() {
  if (!std::exchange(is_probe_due_, false))
    return std::nullopt;
  return transfer_probe{.probe = ++probes_};
}

// The receiver judges a stall, since latency delays the transfer and the news of it alike. The
// sender could not tell a stall from a long round trip. While probes get through, the link is not
// blocked but loses transfers, and each further attempt takes a round trip.
bool channel::is_incoming_stalled() const {
  return timing_.outlasts(incoming_.awaiting_ticks, timing_.stall_timeout()) &&
         (incoming_.attempts >= attempts_max ||
          timing_.outlasts(incoming_.ticks_since_probe, timing_.timeout));
}

bool channel::is_stalled() const {
  const auto limit = std::max(timing_.stall_timeout(), timing_.join_timeout);
  return is_incoming_stalled() ||
         (!outgoing_.open.empty() &&
          (outgoing_.is_stalled || timing_.outlasts(outgoing_.unanswered_ticks, limit)));
}

} // namespace starling
