#include <numeric>

#include <starling/actors/protocol/view.hpp>
#include <starling/config/text.hpp>

namespace starling {

std::string_view name_of(presence state) {
  constexpr std::array names{"absent", "live", "lost", "left", "finished"};
  return names.at(static_cast<size_t>(state));
}

void view::add(member who) {
  const auto state = who == self_ ? presence::live : presence::absent;
  if (entries_.try_emplace(who, entry{.state = state}).second)
    ++counts_.at(index(who.kind)).at(index(state));
}

void view::add_all(role kind, int count) {
  for (int rank = 0; rank < count; ++rank)
    add({.kind = kind, .rank = rank});
}

void view::remove(member who) {
  if (const auto gone = entries_.extract(who))
    --counts_.at(index(who.kind)).at(index(gone.mapped().state));
}

void view::set(member who, presence state) {
  auto& known = entries_.at(who);
  auto& counts = counts_.at(index(who.kind));
  --counts.at(index(known.state));
  ++counts.at(index(state));
  known = {.state = state};
}

void view::depart(member who, presence state) {
  set(who, state);
  entries_.at(who).has_departed = true;
}

member view::primary_of(int64_t epoch) const {
  return member::server(static_cast<int>(epoch % size(role::server)));
}

view::entry view::entry_of(member who) const {
  const auto found = entries_.find(who);
  return found == entries_.end() ? entry{} : found->second;
}

int view::size(role kind) const {
  const auto& counts = counts_.at(index(kind));
  return std::accumulate(counts.begin(), counts.end(), 0);
}

std::vector<member> view::others(role kind) const {
  std::vector<member> members;
  for (auto next = entries_.lower_bound({.kind = kind});
       next != entries_.end() && next->first.kind == kind; ++next)
    if (next->first != self_)
      members.push_back(next->first);
  return members;
}

std::vector<member> view::live_others(role kind) const {
  auto members = others(kind);
  std::erase_if(members, [&](member who) { return !is_live(who); });
  return members;
}

std::string view::missing(role kind) const {
  std::vector<std::string> names;
  for (const auto who : others(kind))
    if (!is_live(who))
      names.push_back(to_string(who));
  return config::listed(names, "and");
}

std::map<int, presence> view::final_states(role kind) const {
  std::map<int, presence> states;
  if (self_.kind == kind)
    states[self_.rank] = presence::finished;
  for (const auto who : others(kind))
    states[who.rank] = is_live(who) ? presence::lost : state(who);
  return states;
}

} // namespace starling
