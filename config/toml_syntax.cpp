#include <algorithm>
#include <charconv>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <starling/config/error.hpp>
#include <starling/config/text.hpp>
#include <starling/config/toml_syntax.hpp>

namespace starling::config {
namespace {

/// TOML++ recurses once for each part of a dotted key, with no limit of its own.
constexpr ptrdiff_t dots_max = 10'000;
constexpr ptrdiff_t nesting_max = 8;

void check_size(std::string_view text, const std::string& source) {
  if (text.size() > file_bytes_max)
    throw error(fmt::format("{}: is over {} bytes, too large for a cluster file; check the name",
                            source, file_bytes_max));
  if (std::ranges::count(text, '.') > dots_max)
    throw error(
        fmt::format("{}: has over {} dots; shorten its dotted keys, or group nodes with "
                    "`count`",
                    source, dots_max));
}

std::string written(const toml::node& node) {
  std::ostringstream out;
  out << toml::toml_formatter(node, toml::format_flags::allow_unicode_strings);
  return out.str();
}

value to_value(const toml::node& node) {
  if (const auto* items = node.as_array()) {
    std::vector<value> list;
    for (const auto& item : *items)
      list.push_back(to_value(item));
    return list;
  }
  if (const auto* flag = node.as_boolean())
    return flag->get();
  if (const auto* whole = node.as_integer())
    return whole->get();
  if (const auto* real = node.as_floating_point())
    return real->get();
  if (const auto* text = node.as_string())
    return text->get();
  return unusable{node.is_table() ? "{...}" : written(node)};
}

class flattener {
public:
  flattener(std::string source, bool has_lines)
      : source_(std::move(source)), has_lines_(has_lines) {}

  void add(const std::string& path, const toml::node& node) {
    if (const auto* table = node.as_table()) {
      record(path, node, table_mark{});
      add_keys(path + ".", *table);
    } else if (node.is_array_of_tables()) {
      record(path, node, table_list_mark{});
      for (size_t index = 0; const auto& item : *node.as_array())
        add(fmt::format("{}.{}", path, index++), item);
    } else {
      record(path, node, to_value(node));
    }
  }

  void add_keys(const std::string& prefix, const toml::table& table) {
    for (const auto& [key, node] : table) {
      // A quoted key with a dot in it must not pass for a path.
      auto name = lower_case(printable(key.str(), 80));
      std::ranges::replace(name, '.', '?');
      add(prefix + name, node);
    }
  }

  entry_map take() { return std::move(entries_); }

private:
  void record(const std::string& path, const toml::node& node, value content) {
    const entry given{.content = std::move(content),
                      .source = source_,
                      .line = has_lines_ ? node.source().begin.line : 0};
    if (std::ranges::count(path, '.') >= nesting_max)
      throw error(fmt::format("{}: {}: is nested over {} deep; no key is", place_of(given), path,
                              nesting_max));
    if (const auto [earlier, is_new] = entries_.emplace(path, given); !is_new)
      throw error(fmt::format("{}: {}: is also at {}, in another letter case; keep one of them",
                              place_of(given), path, place_of(earlier->second)));
  }

  std::string source_;
  bool has_lines_;
  entry_map entries_;
};

std::string_view line_of(std::string_view text, uint32_t line) {
  for (; line > 1 && text.find('\n') != text.npos; --line)
    text.remove_prefix(text.find('\n') + 1);
  return text.substr(0, text.find_first_of("\r\n"));
}

} // namespace

entry_map parse_toml(std::string_view text, const std::string& source) {
  check_size(text, source);
  try {
    flattener flat(source, true);
    flat.add_keys("", toml::parse(text));
    return flat.take();
  } catch (const toml::parse_error& failure) {
    const auto line = failure.source().begin.line;
    throw error(fmt::format(
        "{}:{}: `{}`: {}; the file must be TOML in UTF-8, with text in straight double quotes",
        source, line, printable(line_of(text, line), 60), printable(failure.description())));
  }
}

entry_map parse_assignment(const std::string& path, std::string_view text,
                           const std::string& source) {
  check_size(text, source);
  toml::table parsed;
  try {
    parsed = toml::parse(fmt::format("value = {}", text));
  } catch (const toml::parse_error&) {
    parsed.clear(); // The shell has taken the quotes off a string.
  }
  // People type .1 and True as they would in Python.
  double number = 0;
  const auto word = lower_case(text);
  if (parsed.size() != 1 && (word == "true" || word == "false"))
    parsed.insert_or_assign("value", word == "true");
  else if (parsed.size() != 1 && text.starts_with('.') &&
           std::from_chars(text.begin(), text.end(), number).ptr == text.end())
    parsed.insert_or_assign("value", number);
  else if (parsed.size() != 1 || word == "inf" || word == "nan") // Names; no number may be either.
    parsed.insert_or_assign("value", text);
  flattener flat(source, false);
  flat.add(path, parsed.at("value"));
  return flat.take();
}

std::string to_toml(const value& content) {
  if (const auto* flag = content.as<bool>())
    return fmt::to_string(*flag);
  if (const auto* whole = content.as<int64_t>())
    return fmt::to_string(*whole);
  if (const auto* real = content.as<double>()) {
    const auto digits = fmt::to_string(*real);
    return digits.find_first_of(".en") == digits.npos ? digits + ".0" : digits;
  }
  if (const auto* text = content.as<std::string>())
    return written(toml::value(*text));
  if (const auto* list = content.as<std::vector<value>>()) {
    std::vector<std::string> items;
    std::ranges::transform(*list, std::back_inserter(items), to_toml);
    return fmt::format("[{}]", fmt::join(items, ", "));
  }
  if (const auto* other = content.as<unusable>())
    return other->text;
  return content.as<table_mark>() != nullptr ? "{...}" : "[{...}]";
}

std::string place_of(const entry& given) {
  return given.line == 0 ? given.source : fmt::format("{}:{}", given.source, given.line);
}

} // namespace starling::config
