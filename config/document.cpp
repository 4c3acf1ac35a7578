#include <cerrno>
#include <fstream>
#include <ranges>

#include <fmt/format.h>

#include <starling/config/document.hpp>
#include <starling/config/text.hpp>

namespace starling::config {
namespace {

std::string parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return std::string(path.substr(0, dot == path.npos ? 0 : dot));
}

std::string last_part(std::string_view path) {
  return std::string(path.substr(path.rfind('.') + 1));
}

bool is_index(std::string_view part) {
  return !part.empty() && part.find_first_not_of("0123456789") == part.npos;
}

/// "node.*.name" for "node.3.name".
std::string pattern_of(std::string_view path) {
  const auto parent = parent_of(path);
  const auto part = last_part(path);
  return parent.empty() ? part : pattern_of(parent) + "." + (is_index(part) ? "*" : part);
}

bool is_table(const entry& given) {
  return given.content.as<table_mark>() != nullptr ||
         given.content.as<table_list_mark>() != nullptr;
}

} // namespace

document::document(std::string_view text, std::filesystem::path file)
    : file_(std::move(file)), entries_(parse_toml(text, file_.string())) {}

document document::read(const std::filesystem::path& file) {
  std::ifstream in(file, std::ios::binary);
  std::string text(file_bytes_max + 1, '\0');
  in.read(text.data(), std::ssize(text));
  if (!in.is_open() || in.bad())
    throw error(fmt::format("{}: cannot read it: {}; give the path of a cluster file",
                            file.string(), std::generic_category().message(errno)));
  text.resize(static_cast<size_t>(in.gcount()));
  return {text, file};
}

document document::reread(const document& other) {
  auto fresh = other;
  fresh.used_.clear();
  fresh.conditions_.clear();
  fresh.in_force_.clear();
  return fresh;
}

void document::set(std::string_view assignment) {
  const auto source = "--set " + printable(assignment, 80);
  const size_t equals = assignment.find('=');
  const auto path = lower_case(trimmed(assignment.substr(0, equals)));
  if (equals == assignment.npos || path.empty() || path != printable(path, 200) ||
      path.starts_with('.'))
    throw error(source + ": expected KEY=VALUE, such as run.seed=3");
  const auto text = trimmed(assignment.substr(equals + 1));
  if (text.empty() && (find(path) == nullptr || is_index(last_part(path))))
    throw error(source + ": an empty value removes a key or a named table, but there is none here");
  erase(path);
  is_changed_ = true;
  if (text.empty())
    return;
  make_tables_above(path, source);
  entries_.merge(parse_assignment(path, text, source));
}

void document::erase(const std::string& path) {
  std::erase_if(entries_, [&](const auto& item) {
    return item.first == path || item.first.starts_with(path + ".");
  });
}

void document::make_tables_above(const std::string& path, const std::string& source) {
  const auto parent = parent_of(path);
  if (parent.empty())
    return;
  make_tables_above(parent, source);
  const bool in_list = is_index(last_part(path));
  const value mark = in_list ? value(table_list_mark{}) : value(table_mark{});
  const auto& above =
      entries_.try_emplace(parent, entry{.content = mark, .source = source}).first->second;
  if (!is_table(above))
    throw error(fmt::format("{}: {} is not a table; set it as a whole", source, parent));
  if (above.content.index() != mark.index())
    throw error(
        in_list ? fmt::format("{}: {} is not a list; leave the number out", source, parent)
                : fmt::format("{}: {} is a list; say which by its position from 0, as in {}.0.KEY",
                              source, parent, parent));
}

section document::table(const std::string& name) {
  use(name);
  if (const auto* given = find(name); given && given->content.as<table_mark>() == nullptr)
    throw error_at(name, fmt::format("expected a table; write [{}], with its keys below", name));
  return {*this, name};
}

std::vector<section> document::tables(const std::string& name) {
  use(name);
  if (const auto* given = find(name); given && given->content.as<table_list_mark>() == nullptr)
    throw error_at(name, fmt::format("expected a list of tables; write [[{}]] above each", name));
  std::vector<section> items;
  const auto next = [&] { return fmt::format("{}.{}", name, items.size()); };
  while (find(next()) != nullptr)
    items.push_back(table(next()));
  return items;
}

void document::check() const {
  std::vector<std::string> unused;
  for (const auto& path : entries_ | std::views::keys)
    if (!used_.contains(path))
      unused.push_back(path);
  // The map puts a table before its keys, so a misspelt table is what gets reported.
  for (const auto& path : unused) {
    if (is_index(last_part(path)) && used_.contains(parent_of(path)))
      throw error_at(path, "there is no such item; they are numbered from 0, without gaps");
    if (!known_.contains(pattern_of(path)))
      throw error_at(path, advice_for_unknown(path));
  }
  check_values();
  if (!unused.empty())
    throw error_at(
        unused[0],
        fmt::format(
            "has no effect, since it is only for {}; remove it{}", conditions_.at(unused[0]),
            find(unused[0])->line > 0 && is_changed_ ? ", or add --set " + unused[0] + "=" : ""));
}

void document::check_values() const {
  if (first_refusal_)
    throw error(*first_refusal_);
}

bool document::says(std::string_view path, const std::string& choice) const {
  const auto* given = find(path);
  return given != nullptr && one_of{{choice}}.parse(given->content).has_value();
}

std::string document::advice_for_unknown(const std::string& path) const {
  const auto table = parent_of(pattern_of(path));
  const auto name = last_part(path);
  std::vector<std::string> siblings;
  std::vector<std::string> other_tables;
  std::vector<std::string> other_keys;
  for (const auto& known : known_) {
    const auto home = parent_of(known);
    if (home == table)
      siblings.push_back(last_part(known));
    else if (last_part(known) == name && !home.empty())
      other_tables.push_back(home.ends_with('*') ? "[[" + parent_of(home) + "]]"
                                                 : "[" + home + "]");
    else if (!home.empty() && name.starts_with(last_part(known) + "_"))
      other_keys.push_back("`" + known + "`");
  }
  const auto* what = is_table(*find(path)) ? "table" : "key";
  if (!other_tables.empty() && table.empty())
    return fmt::format("unknown {} here; it belongs under {}", what, listed(other_tables));
  if (const auto guess = nearest(name, siblings))
    return fmt::format("unknown {}; did you mean `{}`?", what, *guess);
  if (!other_tables.empty())
    return fmt::format("unknown {} here; it belongs under {}", what, listed(other_tables));
  if (!other_keys.empty())
    return fmt::format("unknown {}; did you mean {}?", what, listed(other_keys));
  if (siblings.empty())
    return fmt::format("unknown {}; {} takes a plain value", what, parent_of(path));
  return fmt::format("unknown {}; remove it, or use {}", what, listed(siblings));
}

error document::error_at(std::string_view path, std::string_view message) const {
  const auto* given = find(path);
  auto subject = std::string(path);
  if (given != nullptr && !is_table(*given))
    subject += " = " + printable(to_toml(given->content), 80);
  if (given == nullptr)
    given = find(parent_of(path));
  const auto place = given != nullptr ? place_of(*given) : file_.string() + ":1";
  return error{fmt::format("{}: {}: {}", place, subject, message)};
}

void document::refuse(std::string_view path, std::string_view message) {
  if (!first_refusal_)
    first_refusal_ = error_at(path, message).what();
}

const entry* document::find(std::string_view path) const {
  const auto found = entries_.find(path);
  return found == entries_.end() ? nullptr : &found->second;
}

void document::use(const std::string& path) {
  known_.insert(pattern_of(path));
  used_.insert(path);
}

section section::per_node() const {
  auto copy = *this;
  copy.shared_ = false;
  return copy;
}

section section::only_with(bool holds, std::string condition) const {
  auto copy = *this;
  if (!holds && unmet_condition_.empty())
    copy.unmet_condition_ = std::move(condition);
  return copy;
}

bool section::has(std::string_view key) const {
  return unmet_condition_.empty() && owner_->find(path_of(key)) != nullptr;
}

bool section::has_other_than(std::string_view key) const {
  return unmet_condition_.empty() &&
         std::ranges::any_of(owner_->entries_ | std::views::keys, [&](const std::string& path) {
           return parent_of(path) == path_ && last_part(path) != key;
         });
}

bool section::is_from_command_line(std::string_view key) const {
  return has(key) && owner_->find(path_of(key))->line == 0;
}

std::optional<std::filesystem::path> section::find_path(std::string_view key) const {
  const value* given = ask(key);
  const auto text = given != nullptr ? any_text::parse(*given) : std::nullopt;
  if (given != nullptr && !text)
    refuse(key, "expected a path in double quotes, with / between its parts");
  if (!text || refuse_if_foreign(key))
    return std::nullopt;
  return is_from_command_line(key) ? std::filesystem::path(*text)
                                   : owner_->file_.parent_path() / *text;
}

bool section::refuse_if_foreign(std::string_view key) const {
  const bool is_foreign = owner_->is_foreign_ && has(key) && !is_from_command_line(key);
  if (is_foreign)
    refuse(key, "is for this machine to choose, and not for the run; give it with --set");
  return is_foreign;
}

void section::refuse(std::string_view key, std::string_view message) const {
  if (unmet_condition_.empty())
    owner_->refuse(path_of(key), message);
}

void section::record(std::string_view key, const value& content) const {
  if (unmet_condition_.empty())
    owner_->in_force_.push_back(
        {.path = path_of(key), .text = to_toml(content), .shared = shared_});
}

const value* section::ask(std::string_view key) const {
  const auto path = path_of(key);
  if (!unmet_condition_.empty()) {
    owner_->known_.insert(pattern_of(path));
    owner_->conditions_.try_emplace(path, unmet_condition_);
    return nullptr;
  }
  owner_->use(path);
  const auto* given = owner_->find(path);
  return given != nullptr ? &given->content : nullptr;
}

} // namespace starling::config
