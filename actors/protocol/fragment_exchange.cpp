#include <algorithm>
#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/protocol/fragment_exchange.hpp>

namespace starling {
namespace {

constexpr size_t large_values_min = size_t{1} << 24U;

} // namespace

fragment_exchange::fragment_exchange(const training_settings& run, size_t parameters,
                                     communicator& comm, const duration& now)
    : run_(run),
      // No codec takes twice what the values do.
      fragment_bytes_max_(
          2 * sizeof(float) *
              std::max((parameters + run.frozen_values) / fragment_layout::buckets_max,
                       2 * run.exchange.bucket_values_min) +
          2 * sizeof(float) * run.compressed.keys.block_size),
      comm_(comm),
      now_(now),
      block_size_(static_cast<size_t>(run.compressed.keys.block_size)),
      upload_(run.compressed.keys.kind, block_size_),
      download_(run.compressed.keys.download, block_size_) {}

bool fragment_exchange::is_among(const std::vector<member>& members) const {
  return std::ranges::binary_search(members, comm_.self());
}

extent fragment_exchange::fragment_of(size_t bucket, member owner) const {
  const auto place = std::ranges::lower_bound(plan_.owners, owner) - plan_.owners.begin();
  const auto& ends = plan_.share_ends;
  return planned().fragment(bucket, place > 0 ? ends.at(place - 1) : 0, ends.at(place));
}

// -- Sending --------------------------------------------------------------------------------------

void fragment_exchange::begin(int64_t round) {
  own_ = {.round = round};
  if (round > plan_.round) // They would keep the last gradient's memory.
    abandon_fragments();
}

void fragment_exchange::add_early(size_t size, size_t bucket, const tensor& payload,
                                  int64_t examples) {
  own_.is_void |= !own_.buckets.emplace(bucket, payload).second;
  if (own_.is_void)
    return;
  own_.size = size;
  own_.examples = examples;
  own_.is_finite &= upload_.is_finite(payload);
  send_buckets();
}

bool fragment_exchange::finish(size_t size, const tensor& payload, int64_t examples,
                               bool is_as_announced) {
  if (!own_.buckets.empty() &&
      (!is_as_announced || own_.is_void || own_.size != size || own_.examples != examples)) {
    own_ = {.round = own_.round};
    if (plan_.round == own_.round && !done_.sent.empty()) {
      done_.is_spoilt = true;
      report(exchange_report::state::spoilt);
    }
  }
  own_.size = size;
  own_.examples = examples;
  own_.is_absent = size == 0;
  const auto cuts = layout_of(size);
  for (size_t bucket = 0; size > 0 && bucket < cuts.buckets(); ++bucket)
    if (!own_.buckets.contains(bucket))
      own_.is_finite &= upload_.is_finite(own_.buckets[bucket] =
                                              upload_.part_of(payload, size, cuts.bucket(bucket)));
  send_buckets();
  return own_.is_finite;
}

void fragment_exchange::send_buckets() {
  const auto cuts = planned();
  if (own_.round != plan_.round || !is_among(plan_.senders) || done_.is_spoilt ||
      (own_.size != cuts.size() && !own_.is_absent))
    return;
  // Each sender begins with another owner, or all would crowd one link.
  auto owners = plan_.owners;
  std::ranges::rotate(owners, std::ranges::upper_bound(owners, comm_.self()));
  for (size_t bucket = cuts.buckets(); bucket-- > 0;) {
    if ((!own_.is_absent && !own_.buckets.contains(bucket)) || !done_.sent.insert(bucket).second)
      continue;
    for (const auto owner : owners)
      send_part(bucket, owner);
  }
}

void fragment_exchange::send_part(size_t bucket, member owner) {
  const auto payload = own_.is_absent ? tensor() : own_.buckets.at(bucket);
  send(owner, {.bucket = static_cast<uint8_t>(bucket),
               .examples = own_.examples,
               .payload = upload_.part_of(payload, planned().bucket(bucket).size,
                                          fragment_of(bucket, owner))});
}

void fragment_exchange::send(member to, fragment next) {
  next.attempt = plan_.attempt;
  if (to == comm_.self()) {
    take(to, std::move(next));
  } else {
    addressees_.insert(to);
    if (to.kind == role::worker)
      last_dealings_[to] = comm_.age();
    comm_.send(to, std::move(next));
  }
}

void fragment_exchange::abandon_fragments() {
  for (const auto other : std::exchange(addressees_, {}))
    if (comm_.transfers(other).is_sending<fragment>())
      comm_.abandon<fragment>(other);
}

// -- Hearing --------------------------------------------------------------------------------------

void fragment_exchange::hear(const packet& message) {
  const auto& head = head_of(message);
  if (head.from.kind == role::worker)
    last_dealings_[head.from] = comm_.age();
  if (const auto* next = std::get_if<fragment>(&message))
    take(head.from, *next);
  if (head.from != comm_.members().primary() || head.epoch != comm_.members().epoch())
    return;
  if (const auto* plan = std::get_if<exchange_plan>(&message);
      plan != nullptr && !plan->owners.empty())
    follow(*plan);
  else if (const auto* order = std::get_if<slice_order>(&message))
    follow(*order);
}

void fragment_exchange::follow(const exchange_plan& next) {
  const auto last = std::exchange(plan_, next);
  if (last.attempt == next.attempt) {
    for (const auto receiver : plan_.receivers)
      if (!std::ranges::binary_search(last.receivers, receiver))
        send_means(receiver);
  } else {
    if (next.committed == last.attempt)
      residuals_ = std::move(next_residuals_);
    if (next.round == staged_.round)
      staged_ = {};
    next_residuals_.clear();
    done_ = {};
    for (auto* kept : {&parts_, &means_})
      for (auto& bucket : *kept)
        std::erase_if(bucket, [&](const auto& item) {
          return item.second.attempt < next.attempt &&
                 item.second.attempt / attempts_of_server == next.attempt / attempts_of_server;
        });
    abandon_fragments();
    for (const auto other : counterparts())
      comm_.expect(other);
    if (run_.aggregation.is_on() && is_among(plan_.owners))
      done_.judge.emplace(run_.aggregation, plan_.attempt);
    send_buckets();
  }
  for (const auto sender : plan_.senders)
    judge_slice_of(sender);
  for (size_t bucket = 0; bucket < planned().buckets(); ++bucket) {
    average(bucket);
    gather(bucket);
  }
}

void fragment_exchange::take(member from, fragment next) {
  const size_t bucket = next.bucket;
  const bool is_mean = next.is_mean;
  if (bucket >= fragment_layout::buckets_max || next.payload.size_bytes() > fragment_bytes_max_ ||
      (is_mean && from.kind == role::worker && !run_.lets_workers_own()))
    return;
  if (!is_mean && run_.lets_workers_own() && from != comm_.self() && !next.payload.empty()) {
    auto& times = arrivals_[from];
    times = {next.attempt, times.attempt == next.attempt ? times.first : now_, now_};
  }
  (is_mean ? means_ : parts_).at(bucket).insert_or_assign(from, std::move(next));
  if (plan_.attempt == 0 || bucket >= planned().buckets())
    return;
  if (is_mean)
    gather(bucket);
  else if (done_.judge)
    judge_slice_of(from);
  else
    average(bucket);
}

// What was sent to a member's former self has been dropped, and the plan may be newer than that.
void fragment_exchange::note(const view_change& change) {
  if (!change.has_restarted || !addressees_.contains(change.who))
    return;
  send_means(change.who);
  if (own_.round == plan_.round && !done_.is_spoilt &&
      std::ranges::binary_search(plan_.owners, change.who))
    for (const size_t bucket : done_.sent)
      if (own_.is_absent || own_.buckets.contains(bucket)) // A new primary may repeat a round.
        send_part(bucket, change.who);
}

// -- Owning ---------------------------------------------------------------------------------------

void fragment_exchange::average(size_t bucket) {
  auto& parts = parts_.at(bucket);
  const auto has_come = [&](member sender) {
    const auto found = parts.find(sender);
    return found != parts.end() && found->second.attempt == plan_.attempt;
  };
  if (parts.size() < plan_.senders.size() || !is_among(plan_.owners) || done_.judge ||
      done_.means.contains(bucket) || !std::ranges::all_of(plan_.senders, has_come))
    return;
  const auto place = fragment_of(bucket, comm_.self());
  std::vector<admitted_row> rows;
  bool is_sound = true;
  for (const auto sender : plan_.senders) {
    const auto part = std::move(parts.extract(sender).mapped());
    if (part.payload.empty() || place.size == 0)
      continue;
    rows.push_back(
        {.gradient = upload_.decode(part.payload, place.size), .examples = part.examples});
    is_sound &= rows.back().is_finite();
  }
  publish(bucket, is_sound ? mean_of(rows).gradient : tensor());
}

// Only a sender's first slice counts, so it cannot change one that has been vouched for.
void fragment_exchange::judge_slice_of(member sender) {
  const size_t buckets = planned().buckets();
  const auto has_come = [&](const fragments& parts) {
    return parts.contains(sender) && parts.at(sender).attempt == plan_.attempt;
  };
  if (!done_.judge || done_.judge->has_slice_of(sender) ||
      !std::ranges::all_of(std::span(parts_).first(buckets), has_come))
    return;
  size_t size = 0;
  for (size_t bucket = 0; bucket < buckets; ++bucket)
    size += fragment_of(bucket, comm_.self()).size;
  const auto slice = tensor::uninitialized(size);
  bool is_sound = true;
  for (size_t bucket = 0, first = 0; bucket < buckets; ++bucket) {
    const auto part = slice.part(first, fragment_of(bucket, comm_.self()).size);
    is_sound &= upload_.decode_into(parts_.at(bucket).extract(sender).mapped().payload, part);
    first += part.size();
  }
  done_.judge->take(sender, is_sound ? screened(slice) : tensor());
  tell_primary(done_.judge->take_news().value());
}

void fragment_exchange::follow(const slice_order& order) {
  if (!done_.judge)
    return;
  const auto result = done_.judge->follow(order);
  if (auto news = done_.judge->take_news())
    tell_primary(std::move(*news));
  for (size_t bucket = 0, first = 0; first < result.size(); ++bucket) {
    const auto part = result.part(first, fragment_of(bucket, comm_.self()).size);
    publish(bucket, part);
    first += part.size();
  }
}

void fragment_exchange::publish(size_t bucket, const tensor& mean) {
  auto place = fragment_of(bucket, comm_.self());
  place.first += planned().bucket(bucket).first;
  const auto& payload = done_.means[bucket] = mean.empty() ? mean : encode_mean(mean, place);
  auto receivers = plan_.receivers;
  std::ranges::rotate(receivers, std::ranges::upper_bound(receivers, comm_.self()));
  for (const auto receiver : receivers)
    send(receiver, {.bucket = static_cast<uint8_t>(bucket), .is_mean = true, .payload = payload});
}

tensor fragment_exchange::encode_mean(const tensor& mean, extent place) {
  if (download_.is_exact())
    return mean;
  const auto left = residuals_.find(place);
  kernels::feedback error{.residual = left == residuals_.end() ? tensor() : left->second};
  auto payload = download_.encode(mean, &error);
  if (!payload.empty())
    next_residuals_[place] = std::move(error.left);
  return payload;
}

void fragment_exchange::send_means(member to) {
  if (std::ranges::binary_search(plan_.receivers, to))
    for (const auto& [bucket, payload] : done_.means)
      send(to, {.bucket = static_cast<uint8_t>(bucket), .is_mean = true, .payload = payload});
}

// -- Receiving ------------------------------------------------------------------------------------

void fragment_exchange::gather(size_t bucket) {
  if (!is_among(plan_.receivers))
    return;
  const auto cuts = planned();
  // A plain gradient on the host is kept for another attempt, and the aggregate can have its memory
  // afterwards. The copy then holds up the step, so a small model does not wait for that.
  const bool waits_for_memory = upload_.is_exact() && cuts.size() >= large_values_min &&
                                !own_.buckets.empty() &&
                                !own_.buckets.begin()->second.where().is_cuda();
  std::erase_if(means_.at(bucket), [&](const auto& item) {
    const auto& [owner, next] = item;
    if (next.attempt != plan_.attempt || !std::ranges::binary_search(plan_.owners, owner))
      return false;
    if (!done_.received.emplace(bucket, owner).second)
      return true;
    const auto [offset, size] = fragment_of(bucket, owner);
    const size_t first = cuts.bucket(bucket).first + offset;
    auto& aggregate = done_.aggregate;
    aggregate.size = cuts.size();
    if (size > 0 && waits_for_memory) {
      const auto& mean = aggregate.loose[first] = download_.decode(next.payload, size);
      done_.is_sound &= !mean.empty();
    } else if (size > 0) {
      done_.is_sound &= download_.decode_into(next.payload, aggregate.assemble().part(first, size));
    }
    if (done_.received.size() == cuts.buckets() * plan_.owners.size()) {
      staged_ = {plan_.attempt, plan_.round, std::exchange(done_.aggregate, {})};
      report(done_.is_sound ? exchange_report::state::complete : exchange_report::state::unsound);
    }
    return true;
  });
}

std::optional<tensor> fragment_exchange::take_aggregate(int64_t attempt) {
  if (staged_.attempt != attempt)
    return std::nullopt;
  return std::exchange(staged_, {}).aggregate.assemble();
}

tensor& fragment_exchange::mosaic::assemble() {
  if (whole.empty())
    whole = tensor::uninitialized(size);
  for (const auto& [first, mean] : std::exchange(loose, {}))
    std::copy_n(mean.data(), mean.size(), whole.mutable_data() + first);
  return whole;
}

void fragment_exchange::report(exchange_report::state what, std::vector<member> unreachable) {
  exchange_report next{
      .attempt = plan_.attempt, .what = what, .unreachable = std::move(unreachable)};
  for (const auto owner : plan_.owners) {
    const auto times = arrivals_.find(owner);
    const bool is_known = times != arrivals_.end() && times->second.attempt == plan_.attempt;
    next.spans.push_back(
        is_known ? (times->second.last - times->second.first) / std::chrono::microseconds(1) : 0);
  }
  tell_primary(std::move(next));
}

void fragment_exchange::tell_primary(packet message) {
  head_of(message).from = comm_.self();
  if (const auto primary = comm_.members().primary(); primary == comm_.self())
    own_reports_.push_back(std::move(message));
  else
    comm_.send(primary, std::move(message));
}

// -- Staying in touch -----------------------------------------------------------------------------

/// Those with whom this member exchanges fragments. The primary's own view covers its links.
std::vector<member> fragment_exchange::counterparts() const {
  std::set<member> all;
  if (is_among(plan_.senders) || is_among(plan_.receivers))
    all.insert(plan_.owners.begin(), plan_.owners.end());
  if (is_among(plan_.owners)) {
    all.insert(plan_.senders.begin(), plan_.senders.end());
    all.insert(plan_.receivers.begin(), plan_.receivers.end());
  }
  all.erase(comm_.self());
  if (const auto primary = comm_.members().primary(); primary != comm_.self())
    all.erase(primary);
  else
    all.clear();
  return {all.begin(), all.end()};
}

// The primary drops a member that is dead after one timeout, so a second shows that it is not.
void fragment_exchange::tick() {
  auto others = counterparts();
  for (const auto other : others) {
    if (other.kind == role::server) // Those hear from everyone anyway.
      continue;
    comm_.send(other, heartbeat{});
    last_dealings_[other] = comm_.age();
  }
  if (run_.is_open)
    forget_former_workers();
  std::erase_if(others, [&](member other) { return !comm_.has_timed_out(other); });
  done_.cut_off_ticks = others.empty() ? 0 : done_.cut_off_ticks + 1;
  if (comm_.timing().outlasts(done_.cut_off_ticks, comm_.timing().timeout)) {
    done_.cut_off_ticks = 0;
    report(exchange_report::state::cut_off, std::move(others));
  }
}

void fragment_exchange::forget_former_workers() {
  std::erase_if(last_dealings_, [&](const auto& item) {
    const auto& [worker, age] = item;
    if (comm_.members().is_live(worker) ||
        !comm_.timing().outlasts(comm_.age() - age, 2 * comm_.timing().timeout))
      return false;
    if (comm_.self().kind == role::worker) // A server has its own rule for that.
      comm_.forget(worker);
    for (auto* kept : {&parts_, &means_})
      for (auto& bucket : *kept)
        bucket.erase(worker);
    arrivals_.erase(worker);
    addressees_.erase(worker);
    return true;
  });
}

} // namespace starling
