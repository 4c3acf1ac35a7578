#include <algorithm>
#include <functional>

#include <fmt/format.h>

#include <starling/actors/protocol/admissions.hpp>

namespace starling {
namespace {

/// The item with that key in a sorted list. If there is none, `fresh` is put in.
template <class Item, class Key>
Item& entry_for(std::vector<Item>& items, const Item& fresh, Key key) {
  const auto place = std::ranges::lower_bound(items, std::invoke(key, fresh), {}, key);
  if (place != items.end() && std::invoke(key, *place) == std::invoke(key, fresh))
    return *place;
  return *items.insert(place, fresh);
}

void merge_into(token_record& ours, const token_record& theirs) {
  if (theirs.used > 0)
    ours.first_number =
        ours.used > 0 ? std::min(ours.first_number, theirs.first_number) : theirs.first_number;
  ours.last_number = std::max(ours.last_number, theirs.last_number);
  ours.used = std::max(ours.used, theirs.used);
  ours.is_void |= theirs.is_void;
}

} // namespace

void admissions::merge(const admissions& other) {
  for (const uint64_t id : other.ids)
    entry_for(ids, id, std::identity{});
  for (const auto& node : other.evicted)
    entry_for(evicted, node, std::identity{});
  for (const auto& theirs : other.numbers) {
    auto& next = entry_for(numbers, theirs, &group_numbering::group).next;
    next = std::max(next, theirs.next);
  }
  for (const auto& theirs : other.tokens)
    merge_into(entry_for(tokens, theirs, &token_record::digest), theirs);
  time = std::max(time, other.time);
  std::erase_if(tokens, [&](const token_record& own) { return own.expires <= time; });
}

const token_record* admissions::token(const std::string& digest) const {
  const auto place = std::ranges::lower_bound(tokens, digest, {}, &token_record::digest);
  return place != tokens.end() && place->digest == digest ? &*place : nullptr;
}

std::optional<std::string> admissions::objection_to(const std::string& digest, int64_t now) const {
  const auto* found = token(digest);
  if (found == nullptr)
    return "the token is not one of this run's, or has expired";
  if (found->expires <= now)
    return "the token has expired";
  if (found->used >= found->uses)
    return fmt::format("the token is spent: it was for {} machine{}", found->uses,
                       found->uses == 1 ? "" : "s");
  if (found->is_void)
    return "the token is void, since a node that may hold it has been evicted";
  return std::nullopt;
}

int64_t admissions::spend(const std::string& digest) {
  auto& own = entry_for(tokens, {.digest = digest}, &token_record::digest);
  own.last_number = entry_for(numbers, {own.group}, &group_numbering::group).next++;
  if (own.used++ == 0)
    own.first_number = own.last_number;
  return own.last_number;
}

void admissions::evict(const std::string& node, const std::string& group, int64_t number) {
  entry_for(evicted, node, std::identity{});
  for (auto& own : tokens)
    own.is_void |= own.group == group && own.used > 0 && own.first_number <= number &&
                   number <= own.last_number;
}

bool admissions::is_evicted(const std::string& node) const {
  return std::ranges::binary_search(evicted, node);
}

} // namespace starling
