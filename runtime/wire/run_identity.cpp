#include <algorithm>
#include <random>

#include <starling/runtime/wire/run_identity.hpp>

namespace starling::wire {

run_id run_identity::random_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<run_id>(1)(entropy);
}

void run_identity::propose(run_id id) {
  const std::scoped_lock lock(mutex_);
  if (!is_settled_)
    id_ = id;
}

bool run_identity::resume(run_id id) {
  const std::scoped_lock lock(mutex_);
  if (!is_settled_)
    id_ = id;
  is_settled_ = true;
  return id_ == id;
}

run_id run_identity::settle() {
  const std::scoped_lock lock(mutex_);
  is_settled_ = is_hub_;
  return id_;
}

run_claim run_identity::claim() const {
  const std::scoped_lock lock(mutex_);
  if (!is_hub_)
    return {};
  return {.id = id_, .is_settled = is_settled_, .is_binding = is_settled_ && liars_ == 0};
}

void run_identity::hear(const std::string& hub, run_claim theirs) {
  const std::scoped_lock lock(mutex_);
  heard_[hub] = theirs;
  const auto votes_for = [&](run_id id) {
    return std::ranges::count(heard_, id, [](const auto& other) { return other.second.id; });
  };
  if (is_hub_) {
    const bool is_outvoted = liars_ > 0 && theirs.is_settled &&
                             votes_for(theirs.id) > std::max<ptrdiff_t>(liars_, votes_for(id_));
    if (is_settled_ ? is_outvoted : theirs.is_settled || theirs.id < id_) {
      id_ = theirs.id;
      is_settled_ = theirs.is_settled;
    }
    return;
  }
  // Among equals a worker keeps its id, so that a stray hub of another run does not take it along.
  const auto standing = [&](const auto& item) {
    const auto& next = item.second;
    return std::tuple(next.is_settled, votes_for(next.id), next.is_settled && next.id == id_,
                      ~next.id);
  };
  id_ = std::ranges::max_element(heard_, {}, standing)->second.id;
}

} // namespace starling::wire
