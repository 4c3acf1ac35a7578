#pragma once

#include <algorithm>
#include <filesystem>
#include <set>

#include <starling/config/error.hpp>
#include <starling/config/forms.hpp>
#include <starling/config/settings.hpp>

namespace starling::config {

class section;

/// A cluster file that is being read. It knows where each key was given and which were asked for.
///
/// A reader that meets a bad value gets the default and goes on; `check` throws afterwards. By then
/// every key has been asked for, so a typo is reported as one, and not as the missing key or the
/// impossible combination that it causes.
class document {
public:
  document(std::string_view text, std::filesystem::path file);
  static document read(const std::filesystem::path& file);

  /// A copy that nobody has read yet.
  static document reread(const document& other);

  /// Applies `--set path=value`. An empty value removes the key or table.
  void set(std::string_view assignment);

  /// For a file that another machine has written. Only `set` can then give a path or an address,
  /// so the file can neither reach into this machine nor read its environment.
  void distrust() { is_foreign_ = true; }

  section table(const std::string& name);
  /// The tables of a `[[name]]` list.
  std::vector<section> tables(const std::string& name);

  /// Throws for an unknown key, else for the first refused value, else for a key with no effect.
  void check() const;
  /// The same for a reader of only some tables, to whom the other keys are unknown.
  void check_values() const;

  /// Whether `path` is given as this choice. That does not count as reading it.
  bool says(std::string_view path, const std::string& choice) const;
  bool has(std::string_view path) const { return find(path) != nullptr; }

  /// An error about `path`, placed at its line, or at its table's if it was not given.
  error error_at(std::string_view path, std::string_view message) const;
  void refuse(std::string_view path, std::string_view message);

  const std::filesystem::path& file() const { return file_; }
  /// Every table and key that a reader knows, with "*" for the index in a list of tables.
  const std::set<std::string>& known() const { return known_; }
  const std::vector<setting>& in_force() const { return in_force_; }

private:
  friend class section;

  const entry* find(std::string_view path) const;
  void erase(const std::string& path);
  void make_tables_above(const std::string& path, const std::string& source);
  void use(const std::string& path);
  std::string advice_for_unknown(const std::string& path) const;

  std::filesystem::path file_;
  entry_map entries_;
  std::set<std::string> known_;
  std::set<std::string> used_;
  std::map<std::string, std::string> conditions_;
  bool is_changed_ = false; ///< By the command line.
  bool is_foreign_ = false;
  std::optional<std::string> first_refusal_;
  std::vector<setting> in_force_;
};

/// One possible value of a key such as `kind`, and the keys that only it uses.
template <class T>
struct choice {
  std::string name;
  T meaning;
  std::vector<std::string> keys;
};

/// One table of a document.
class section {
public:
  section(document& owner, std::string path) : owner_(&owner), path_(std::move(path)) {}

  /// The same table, for keys that may differ between the nodes of a run.
  section per_node() const;

  /// The same table, which has an effect only under `condition`. Unless that `holds`, readers get
  /// the defaults, and any key that is given is reported as having no effect.
  section only_with(bool holds, std::string condition) const;

  bool has(std::string_view key) const;
  bool has_other_than(std::string_view key) const;
  bool is_from_command_line(std::string_view key) const;

  /// The key's value, if it is given and of that form.
  template <class Form>
  std::optional<typename Form::type> find(std::string_view key, const Form& form) const {
    const value* given = ask(key);
    if (given == nullptr)
      return std::nullopt;
    auto result = form.parse(*given);
    const bool is_quoted = std::is_arithmetic_v<typename Form::type> && given->as<std::string>();
    if (result)
      record(key, Form::show(*result));
    else
      refuse(key, "expected " + form.expected() +
                      (is_quoted && !is_from_command_line(key) ? ", without quotes" : ""));
    return result;
  }

  template <class Form>
  Form::type get(std::string_view key, const Form& form, Form::type fallback) const {
    if (auto given = find(key, form))
      return std::move(*given);
    record(key, Form::show(fallback));
    return fallback;
  }

  /// The meaning of the name that `key` gives; by default, of `usual`, or else of the first.
  template <class T>
  T choose(std::string_view key, const std::vector<choice<T>>& choices,
           const std::optional<std::string>& usual = {}) const {
    return pick(key, choices, usual).meaning;
  }

  template <class T>
  choice<T> pick(std::string_view key, const std::vector<choice<T>>& choices,
                 const std::optional<std::string>& usual = {}) const {
    one_of form;
    std::map<std::string, one_of> users;
    for (const auto& option : choices) {
      form.names.push_back(option.name);
      for (const auto& own_key : option.keys)
        users[own_key].names.push_back(option.name);
    }
    for (const auto& [own_key, names] : users)
      only_with(false, path_of(key) + " = " + names.expected()).ask(own_key);
    const auto name = get(key, form, usual.value_or(form.names.front()));
    return *std::ranges::find(choices, name, &choice<T>::name);
  }

  /// A path: relative to the file or, if it comes from `--set`, to the working directory. It is
  /// not recorded as in force.
  std::optional<std::filesystem::path> find_path(std::string_view key) const;

  /// Refuses a key that a distrusted document has brought, and returns whether it has.
  bool refuse_if_foreign(std::string_view key) const;

  void refuse(std::string_view key, std::string_view message) const;
  /// Whether anything in the document has been refused.
  bool has_refusal() const { return owner_->first_refusal_.has_value(); }

  /// Notes the value in force for `key`, such as a default that was worked out later.
  void record(std::string_view key, const value& content) const;

  const std::string& path() const { return path_; }
  std::string path_of(std::string_view key) const { return path_ + "." + std::string(key); }

private:
  const value* ask(std::string_view key) const;

  document* owner_;
  std::string path_;
  std::string unmet_condition_;
  bool shared_ = true;
};

} // namespace starling::config
