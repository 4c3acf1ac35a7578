#include <utility>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/actors/server/checkpointer.hpp>

namespace starling {

saved_state checkpointer::save() const {
  auto state = training_.save();
  states_.save(state);
  data_dealer::save(training_.given().site == update_site::replicas ? held_data_ : dealer_.mark(),
                    state);
  std::vector<int64_t> pairs;
  for (const auto& [rank, record] : training_.records()) {
    const auto worker = member::worker(rank);
    const auto own = uploads_.contains(worker) ? uploads_.at(worker) : upload{};
    pairs.insert(pairs.end(),
                 {static_cast<int64_t>(own.incarnation), static_cast<int64_t>(own.bytes)});
  }
  if (term_ > 0)
    state.put("term", {term_});
  state.put("bytes_up", {static_cast<int64_t>(bytes_up_)});
  state.put("bytes_up.by_incarnation", pairs);
  state.put("bytes_down", {static_cast<int64_t>(bytes_down())});
  host_.stamp(comm_.self().rank, state);
  return state;
}

void checkpointer::restore(const saved_state& in) {
  training_.restore(in);
  for (const auto worker : comm_.members().others(role::worker))
    training_.enrol(worker.rank);
  states_.restore(in);
  dealer_.go_back_to(held_data_ = data_dealer::load(in));
  bytes_down_offset_ = static_cast<uint64_t>(in.number("bytes_down")) - comm_.bytes_sent();
  bytes_up_ = static_cast<uint64_t>(in.number("bytes_up"));
  const auto pairs = in.numbers("bytes_up.by_incarnation", 2);
  term_ = in.count("term");
  // The pairs are in the order of the saved records.
  const auto ranks = in.counts("workers", 1, config::ranks_max);
  for (const auto& [rank, record] : training_.records()) {
    const auto worker = member::worker(rank);
    comm_.members().add(worker);
    auto& own = uploads_[worker];
    const auto index =
        ranks.empty() ? rank : std::ranges::find(ranks, int64_t{rank}) - ranks.begin();
    const size_t place = 2 * static_cast<size_t>(index);
    const auto saved = place < pairs.size() ? upload{static_cast<uint64_t>(pairs[place]),
                                                     static_cast<uint64_t>(pairs[place + 1])}
                                            : upload{};
    // A backup hears the workers itself, and may know better.
    if (comm_.members().state(worker) == presence::absent || own.incarnation == saved.incarnation) {
      own = {saved.incarnation, std::max(own.bytes, saved.bytes)};
      bytes_up_ -= saved.bytes;
    }
    bytes_up_ += own.bytes;
  }
}

void checkpointer::checkpoint() {
  last_step_ = training_.version();
  host_.checkpointed(comm_.self(), save());
}

void checkpointer::count_upload(const packet& message) {
  const auto& head = head_of(message);
  auto& own = uploads_[head.from];
  if (std::exchange(own.incarnation, head.incarnation) != head.incarnation)
    own.bytes = 0;
  // A worker's own count includes what the link has lost, but a liar's is not to be believed.
  uint64_t fresh = head.bytes_sent - std::min(head.bytes_sent, own.bytes);
  if (training_.aggregation().is_on())
    fresh = type_of(message).is_liveness ? 0 : encoded_size(message);
  own.bytes += fresh;
  bytes_up_ += fresh;
}

uint64_t checkpointer::bytes_from(member worker) const {
  const auto found = uploads_.find(worker);
  return found == uploads_.end() ? 0 : found->second.bytes;
}

} // namespace starling
