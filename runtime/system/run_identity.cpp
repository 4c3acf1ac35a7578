#include <algorithm>
#include <charconv>
#include <chrono>
#include <random>

#include <fmt/format.h>

#include <starling/runtime/system/run_identity.hpp>

namespace starling {

std::string to_hex(run_id id) {
  return fmt::format("{:016x}", id);
}

std::optional<run_id> parse_run_id(std::string_view text) {
  run_id id = 0;
  std::from_chars(std::to_address(text.begin()), std::to_address(text.end()), id, 16);
  return to_hex(id) == text ? std::optional(id) : std::nullopt;
}

// The time comes first, so that the lower of two ids is that of the older run.
run_id run_identity::random_id() {
  const auto now = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
  return static_cast<run_id>(now) << 32U | std::random_device()();
}

void run_identity::propose(run_id id) {
  const std::scoped_lock lock(mutex_);
  if (!is_settled_)
    id_ = id;
}

bool run_identity::resume(run_id id) {
  const std::scoped_lock lock(mutex_);
  if (!is_settled_) {
    id_ = id;
    is_untried_ = true;
  }
  is_settled_ = true;
  return id_ == id;
}

run_id run_identity::settle() {
  const std::scoped_lock lock(mutex_);
  is_settled_ = is_owner_;
  is_untried_ = false;
  return id_;
}

run_claim run_identity::claim() const {
  const std::scoped_lock lock(mutex_);
  if (!is_owner_)
    return {};
  return {.id = id_, .is_settled = is_settled_, .is_binding = is_untried_ && liars_ == 0};
}

void run_identity::hear(const std::string& owner, run_claim theirs) {
  const std::scoped_lock lock(mutex_);
  heard_[owner] = theirs;
  const auto votes_for = [&](run_id id) {
    return std::ranges::count(heard_, id, [](const auto& other) { return other.second.id; });
  };
  if (is_owner_) {
    const bool is_stronger =
        liars_ > 0 ? votes_for(theirs.id) > std::max<ptrdiff_t>(liars_, votes_for(id_))
                   : theirs.id < id_;
    if (is_settled_ ? theirs.is_settled && is_stronger : theirs.is_settled || theirs.id < id_) {
      id_ = theirs.id;
      is_settled_ = theirs.is_settled;
    }
    return;
  }
  // Among equals a worker keeps its id, so that a stray owner of another run does not take it
  // along.
  const auto standing = [&](const auto& item) {
    const auto& next = item.second;
    return std::tuple(next.is_settled, votes_for(next.id), next.is_settled && next.id == id_,
                      ~next.id);
  };
  id_ = std::ranges::max_element(heard_, {}, standing)->second.id;
}

} // namespace starling
