#include <fmt/format.h>

#include <starling/actors/algorithms/attacks/attack.hpp>
#include <starling/actors/algorithms/staleness/registry.hpp>
#include <starling/cluster.hpp>
#include <starling/config/compression.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

void check_spelling(const std::string& word) {
  constexpr size_t length_max = 64;
  if (word.empty() || word.size() > length_max || word[0] < 'a' ||
      word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != word.npos)
    throw setup_error(
        fmt::format(R"("{}" cannot stand in a cluster file; begin with a letter, and use up to {} )"
                    "lower-case letters, digits and underscores",
                    config::printable(word, 80), length_max));
}

template <class Extension>
void admit(Extension next, bool has_functions, const std::vector<std::string>& built_in) {
  check_spelling(next.name);
  for (const auto& key : next.keys)
    check_spelling(key.first);
  if (std::ranges::count(built_in, next.name) > 0)
    throw setup_error(fmt::format(R"("{}" is built in; choose another name)", next.name));
  if (!has_functions)
    throw setup_error(fmt::format(R"("{}" lacks a function; give it all of them)", next.name));
  config::registered<Extension>::add(std::move(next));
}

} // namespace

void register_rule(custom_rule rule) {
  if (std::min(rule.rows_per_liar, rule.rows_beyond) < 1 ||
      std::max(rule.rows_per_liar, rule.rows_beyond) > kernels::rows_max)
    throw setup_error(
        fmt::format("give rows_per_liar and rows_beyond from 1 to {}", kernels::rows_max));
  const bool has_functions = rule.aggregate != nullptr;
  admit(std::move(rule), has_functions, robust::rule_names());
}

void register_staleness_rule(custom_staleness_rule rule) {
  const bool has_functions = rule.weigh != nullptr;
  admit(std::move(rule), has_functions, staleness_rule_names());
}

void register_attack(custom_attack attack) {
  const bool has_functions = attack.forge != nullptr;
  admit(std::move(attack), has_functions, starling::attack::names());
}

void register_codec(custom_codec codec) {
  const bool has_functions = codec.bytes_max && codec.encode && codec.decode;
  admit(std::move(codec), has_functions, config::names_of(config::built_in_codecs()));
}

} // namespace starling
