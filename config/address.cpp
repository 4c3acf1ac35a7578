#include <algorithm>

#include <fmt/format.h>

#include <starling/config/address.hpp>
#include <starling/config/text.hpp>

namespace starling::config {
namespace {

struct address_form : any_text {
  static std::string expected() {
    return R"("host:port" with a port from 1 to 65535, such as "hub:7000" or "[::1]:7000")";
  }
};

} // namespace

std::optional<address> parse_address(const std::string& text) {
  const size_t colon = text.rfind(':');
  if (colon == text.npos)
    return std::nullopt;
  auto host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed)
    host = host.substr(1, host.size() - 2);
  const auto port = small_number(std::string_view(text).substr(colon + 1)).value_or(0);
  if (port == 0 || !is_made_of(host, bracketed ? ":.%-_" : ".-_"))
    return std::nullopt;
  return address{.host = host, .port = port};
}

namespace {

/// Returns the first variable that is not set, if any. No variable within another is filled in.
std::string fill_in_variables(std::string& text) {
  for (size_t first = text.find("${"); first != text.npos; first = text.find("${", first)) {
    const size_t last = text.find('}', first);
    const auto inside = text.substr(first + 2, last - first - 2);
    const size_t dash = inside.find(":-");
    auto name = inside.substr(0, dash);
    if (last == text.npos || !is_made_of(name, "_"))
      break;
    const char* found = std::getenv(name.c_str()); // NOLINT(concurrency-mt-unsafe): none is set.
    const bool is_set = found != nullptr && *found != '\0';
    if (!is_set && dash == inside.npos)
      return name;
    auto filling = is_set ? std::string(found) : inside.substr(dash + 2);
    // Kubernetes and torchrun give an IPv6 address without the brackets that it needs here.
    if (first == 0 && text[last + 1] == ':' && std::ranges::count(filling, ':') > 1 &&
        !filling.starts_with('['))
      filling.insert(0, 1, '[').push_back(']');
    text.replace(first, last + 1 - first, filling);
    first += filling.size();
  }
  return "";
}

} // namespace

std::string to_string(const address& where) {
  if (!where.unset_variable.empty())
    return printable(where.host);
  return where.host.find(':') == where.host.npos ? fmt::format("{}:{}", where.host, where.port)
                                                 : fmt::format("[{}]:{}", where.host, where.port);
}

address_key::address_key(const section& keys, std::string key)
    : keys_(keys.per_node()), key_(std::move(key)), text_(keys_.find(key_, address_form{})) {
  constexpr size_t length_max = 400;
  if (text_ && text_->size() > length_max) {
    keys_.refuse(key_, "expected " + address_form::expected());
    text_.reset();
  }
  if (keys_.refuse_if_foreign(key_))
    text_.reset();
}

std::optional<address> address_key::at(std::optional<int> index) const {
  if (!text_)
    return std::nullopt;
  constexpr std::string_view mark = "{index}";
  auto text = *text_;
  for (size_t first = text.find(mark); index && first != text.npos; first = text.find(mark))
    text.replace(first, mark.size(), std::to_string(*index));
  if (auto unset = fill_in_variables(text); !unset.empty())
    return address{.host = text, .unset_variable = std::move(unset)};
  auto found = parse_address(text);
  if (!found && has_index() && !index)
    keys_.refuse(key_, "only a node with `count` has an {index}; write the address out");
  else if (!found)
    keys_.refuse(key_, fmt::format("{}expected {}",
                                   text == *text_ ? "" : "comes to \"" + printable(text) + "\"; ",
                                   address_form::expected()));
  return found;
}

address settled(const address& where, const document& file, const std::string& path) {
  if (!where.unset_variable.empty())
    throw file.error_at(
        path,
        fmt::format(
            "the environment has no {0}, or it is empty; export it, or write ${{{0}:-default}}",
            where.unset_variable));
  return where;
}

} // namespace starling::config
