#pragma once

#include <memory>
#include <mutex>

#include <starling/config/document.hpp>
#include <starling/extensions.hpp>

namespace starling::config {

/// An extension that a file has named, with the keys in force.
template <class Extension>
struct chosen {
  std::shared_ptr<const Extension> code;
  extension_keys keys;
};

/// The extensions of one kind that this process has registered.
template <class Extension>
class registered {
public:
  static void add(Extension next) {
    const std::scoped_lock lock(registry().mutex);
    const auto name = next.name;
    registry().by_name[name] = std::make_shared<const Extension>(std::move(next));
  }

  /// `built_in`, and then each of them, with that one `meaning`.
  template <class T>
  static std::vector<choice<T>> after(std::vector<choice<T>> built_in, T meaning) {
    const std::scoped_lock lock(registry().mutex);
    for (const auto& [name, code] : registry().by_name) {
      auto& option = built_in.emplace_back(choice<T>{name, meaning});
      for (const auto& key : code->keys)
        option.keys.push_back(key.first);
    }
    return built_in;
  }

  /// Reads the keys of the one of that name.
  static chosen<Extension> read(const section& keys, const std::string& name) {
    const std::scoped_lock lock(registry().mutex);
    chosen<Extension> result{.code = registry().by_name.at(name)};
    constexpr real any_number{.min = std::numeric_limits<float>::lowest()};
    for (const auto& [key, usual] : result.code->keys)
      result.keys[key] = keys.get(key, any_number, usual);
    return result;
  }

private:
  struct contents {
    std::mutex mutex;
    std::map<std::string, std::shared_ptr<const Extension>> by_name;
  };

  /// A function, so that a static initialiser may register.
  static contents& registry() {
    static contents all;
    return all;
  }
};

template <class T>
std::vector<std::string> names_of(const std::vector<choice<T>>& choices) {
  std::vector<std::string> names(choices.size());
  std::ranges::transform(choices, names.begin(), &choice<T>::name);
  return names;
}

} // namespace starling::config
