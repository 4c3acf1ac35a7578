#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/config/text.hpp>

namespace starling::config {
namespace {

/// How many insertions, deletions, replacements and swaps of neighbours turn `a` into `b`.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector cost(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min({cost[i - 1][j] + 1, cost[i][j - 1] + 1,
                             cost[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost[a.size()][b.size()];
}

/// batch_size for batch, learning_rate for lr, or type for kind.
bool is_other_name_for(std::string_view typed, std::string_view candidate) {
  std::string initials;
  for (size_t i = 0; i < typed.size(); ++i)
    if (i == 0 || typed[i - 1] == '_')
      initials += typed[i];
  // What papers and other tools call the same.
  const std::map<std::string_view, std::string_view> synonyms{{"name", "kind"},
                                                              {"type", "kind"},
                                                              {"method", "kind"},
                                                              {"ratio", "k"},
                                                              {"compress_ratio", "k"},
                                                              {"density", "k"},
                                                              {"num_cols", "columns"},
                                                              {"inner_steps", "local_steps"},
                                                              {"local_epochs", "local_steps"},
                                                              {"rounds", "steps"},
                                                              {"clients_per_round", "sample"},
                                                              {"fraction_fit", "sample"},
                                                              {"gamma", "consensus_step"},
                                                              {"tau", "clip_radius"},
                                                              {"radius", "clip_radius"},
                                                              {"graph", "topology"},
                                                              {"timeout", "gossip_timeout"}};
  const auto words = fmt::format("_{}_", typed);
  return initials == candidate || words.find(fmt::format("_{}_", candidate)) != words.npos ||
         (synonyms.contains(typed) && synonyms.at(typed) == candidate);
}

} // namespace

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

bool is_made_of(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           punctuation.find(letter) != punctuation.npos;
  });
}

std::optional<uint16_t> small_number(std::string_view digits) {
  uint16_t number = 0;
  const auto [rest, status] = std::from_chars(digits.begin(), digits.end(), number);
  return status == std::errc{} && rest == digits.end() ? std::optional(number) : std::nullopt;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

std::string printable(std::string_view text, size_t length_max) {
  std::string result(text.substr(0, length_max));
  std::ranges::replace_if(result, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
  return text.size() > length_max ? result + "..." : result;
}

std::string listed(std::span<const std::string> items, std::string_view last) {
  constexpr size_t shown_max = 20;
  if (items.size() < 2)
    return items.empty() ? "" : items[0];
  if (items.size() > shown_max)
    return fmt::format("{} and {} more", fmt::join(items.first(shown_max), ", "),
                       items.size() - shown_max);
  return fmt::format("{} {} {}", fmt::join(items.first(items.size() - 1), ", "), last,
                     items.back());
}

std::optional<std::string> nearest(std::string_view typed,
                                   std::span<const std::string> candidates) {
  typed = typed.substr(0, 64);
  std::optional<std::string> best;
  size_t best_distance = std::max<size_t>(1, typed.size() / 3) + 1;
  for (const auto& candidate : candidates) {
    if (const size_t distance = edit_distance(typed, candidate); distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  for (const auto& candidate : candidates)
    if (!best && is_other_name_for(typed, candidate))
      best = candidate;
  return best;
}

} // namespace starling::config
