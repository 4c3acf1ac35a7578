#include <algorithm>
#include <utility>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/actors/protocol/fragment_exchange.hpp>

namespace starling {

fragment_exchange::fragment_exchange(const config::compression_table& codecs,
                                     const exchange_settings& settings, communicator& comm,
                                     const duration& now)
    : comm_(comm),
      now_(now),
      block_size_(static_cast<size_t>(codecs.block_size)),
      bucket_values_min_(settings.bucket_values_min),
      is_partitioned_(settings.is_partitioned),
      upload_(codecs.kind, block_size_),
      download_(codecs.download, block_size_) {}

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
    const auto payload = own_.is_absent ? tensor() : own_.buckets.at(bucket);
    for (const auto owner : owners) {
      const auto part = fragment_of(bucket, owner);
      send(owner, {.bucket = static_cast<uint8_t>(bucket),
                   .examples = own_.examples,
                   .payload = upload_.part_of(payload, cuts.bucket(bucket).size, part)});
    }
  }
}

void fragment_exchange::send(member to, fragment next) {
  next.attempt = plan_.attempt;
  if (to == comm_.self()) {
    take(to, std::move(next));
  } else {
    addressees_.insert(to);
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
  if (const auto* next = std::get_if<fragment>(&message))
    take(head.from, *next);
  else if (const auto* plan = std::get_if<exchange_plan>(&message);
           plan != nullptr && head.from == comm_.members().primary() &&
           head.epoch == comm_.members().epoch() && !plan->owners.empty())
    follow(*plan);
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
    send_buckets();
  }
  for (size_t bucket = 0; bucket < planned().buckets(); ++bucket) {
    average(bucket);
    gather(bucket);
  }
}

void fragment_exchange::take(member from, fragment next) {
  const size_t bucket = next.bucket;
  const bool is_mean = next.is_mean;
  if (bucket >= fragment_layout::buckets_max)
    return;
  if (!is_mean && is_partitioned_ && from != comm_.self() && !next.payload.empty()) {
    auto& times = arrivals_[from];
    times = {next.attempt, times.attempt == next.attempt ? times.first : now_, now_};
  }
  (is_mean ? means_ : parts_).at(bucket).insert_or_assign(from, std::move(next));
  if (plan_.attempt == 0 || bucket >= planned().buckets())
    return;
  if (is_mean)
    gather(bucket);
  else
    average(bucket);
}

// What was sent to a member's former self has been dropped, and the plan may be newer than that.
void fragment_exchange::note(const view_change& change) {
  if (!change.has_restarted || !addressees_.contains(change.who))
    return;
  send_means(change.who);
  if (change.who != comm_.members().primary() &&
      std::ranges::binary_search(plan_.owners, change.who)) {
    done_.is_spoilt = true;
    report(exchange_report::state::spoilt);
  }
}

// -- Owning ---------------------------------------------------------------------------------------

void fragment_exchange::average(size_t bucket) {
  auto& parts = parts_.at(bucket);
  const auto has_come = [&](member sender) {
    const auto found = parts.find(sender);
    return found != parts.end() && found->second.attempt == plan_.attempt;
  };
  if (parts.size() < plan_.senders.size() || !is_among(plan_.owners) ||
      done_.means.contains(bucket) || !std::ranges::all_of(plan_.senders, has_come))
    return;
  auto place = fragment_of(bucket, comm_.self());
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
  place.first += planned().bucket(bucket).first;
  const auto mean = is_sound ? mean_of(rows).gradient : tensor();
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
  const auto wanted =
      left == residuals_.end() ? mean : decoded{.dense = mean}.added_to(left->second);
  auto payload = download_.encode(wanted);
  if (!payload.empty())
    next_residuals_[place] =
        decoded{.dense = download_.decode(payload, place.size)}.added_to(wanted, -1);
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
  std::erase_if(means_.at(bucket), [&](const auto& item) {
    const auto& [owner, next] = item;
    if (next.attempt != plan_.attempt || !std::ranges::binary_search(plan_.owners, owner))
      return false;
    if (!done_.received.emplace(bucket, owner).second)
      return true;
    const auto place = fragment_of(bucket, owner);
    const auto mean = place.size > 0 ? download_.decode(next.payload, place.size) : tensor();
    done_.is_sound &= mean.size() == place.size;
    done_.aggregate.size = cuts.size();
    if (!mean.empty())
      done_.aggregate.loose.emplace(cuts.bucket(bucket).first + place.first, mean);
    // A plain gradient on the host is kept for another attempt. The aggregate waits for its memory.
    if (!upload_.is_exact() || own_.buckets.empty() ||
        own_.buckets.begin()->second.where().is_cuda())
      done_.aggregate.assemble();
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

const tensor& fragment_exchange::mosaic::assemble() {
  if (whole.empty())
    whole = tensor::uninitialized(size);
  for (const auto& [first, mean] : std::exchange(loose, {}))
    std::copy_n(mean.data(), mean.size(), whole.mutable_data() + first);
  return whole;
}

void fragment_exchange::report(exchange_report::state what, std::vector<member> unreachable) {
  exchange_report next{.head = {.from = comm_.self()},
                       .attempt = plan_.attempt,
                       .what = what,
                       .unreachable = std::move(unreachable)};
  for (const auto owner : plan_.owners) {
    const auto times = arrivals_.find(owner);
    const bool is_known = times != arrivals_.end() && times->second.attempt == plan_.attempt;
    next.spans.push_back(
        is_known ? (times->second.last - times->second.first) / std::chrono::microseconds(1) : 0);
  }
  if (const auto primary = comm_.members().primary(); primary == comm_.self())
    own_reports_.push_back(std::move(next));
  else
    comm_.send(primary, std::move(next));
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
  for (const auto other : others)
    if (other.kind == role::worker) // Servers hear from everyone anyway.
      comm_.send(other, heartbeat{});
  std::erase_if(others, [&](member other) { return !comm_.has_timed_out(other); });
  done_.cut_off_ticks = others.empty() ? 0 : done_.cut_off_ticks + 1;
  if (comm_.timing().outlasts(done_.cut_off_ticks, comm_.timing().timeout)) {
    done_.cut_off_ticks = 0;
    report(exchange_report::state::cut_off, std::move(others));
  }
}

} // namespace starling
