#include <algorithm>
#include <numeric>
#include <set>

#include <starling/actors/algorithms/staleness/sampler.hpp>
#include <starling/kernels/random.hpp>

namespace starling {
namespace {

/// So many of the `workers`, or all, drawn evenly by Floyd's method.
std::vector<int> some_of(const std::vector<int>& workers, size_t count, random_stream draws) {
  std::set<int> drawn;
  for (size_t last = workers.size() - std::min(count, workers.size()); last < workers.size();
       ++last)
    if (!drawn.insert(workers[draws.below(last + 1)]).second)
      drawn.insert(workers[last]);
  return {drawn.begin(), drawn.end()};
}

} // namespace

epoch_book::epoch_book(std::vector<int64_t> turns)
    : turns_(std::move(turns)), taken_(turns_.size()) {
  begin_epoch();
}

void epoch_book::begin_epoch() {
  eligible_.resize(turns_.size());
  std::iota(eligible_.begin(), eligible_.end(), 0);
}

int64_t epoch_book::take_turn(int worker) {
  const int64_t turn = ++taken_.at(worker);
  if (turn % turns_.at(worker) == 0)
    eligible_.erase(std::ranges::lower_bound(eligible_, worker));
  if (eligible_.empty())
    begin_epoch();
  return turn;
}

void sampler::draw_next_round() {
  asked_.clear();
  const random_stream draws(settings_.seed, "sample", static_cast<uint64_t>(++round_));
  for (const int worker : some_of(book_.eligible(), settings_.size, draws))
    asked_[worker] = book_.take_turn(worker);
}

bool sampler::fill(int64_t round, const std::function<bool(int)>& can_answer) {
  const bool is_new = round != round_;
  if (round < round_)
    *this = sampler(settings_);
  while (round_ < round)
    draw_next_round();
  auto lacking = settings_.size - std::ranges::count_if(asked_, [&](const auto& item) {
                   return can_answer(item.first);
                 });
  if (lacking <= 0)
    return is_new;
  // Servers that differ on who is absent must not ask different workers, each of whom would wait
  // for the other servers' models. So all go through one order, and pass over nobody.
  const uint64_t key =
      random_stream(settings_.seed, "stand-ins", static_cast<uint64_t>(round)).bits();
  std::vector<int> others;
  for (int worker = 0; worker < std::ssize(settings_.turns); ++worker)
    if (!asked_.contains(worker))
      others.push_back(worker);
  std::ranges::sort(others, {}, [&](int worker) { return scramble(key + worker); });
  for (auto next = others.begin(); next != others.end() && lacking > 0; ++next) {
    asked_[*next] = 0;
    lacking -= can_answer(*next) ? 1 : 0;
  }
  return is_new || !others.empty();
}

std::optional<int64_t> sampler::turn_of(int worker, int64_t round) const {
  const auto found = asked_.find(worker);
  return round == round_ && found != asked_.end() ? std::optional(found->second) : std::nullopt;
}

} // namespace starling
