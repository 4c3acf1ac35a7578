#include <cctype>
#include <charconv>

#include <fmt/format.h>

#include <starling/config/nodes.hpp>
#include <starling/config/text.hpp>

namespace starling::config {
namespace {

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

/// A node's name is also the name of its folder.
struct name_form : any_text {
  static std::optional<type> parse(const value& given) {
    const auto name = any_text::parse(given);
    const bool fits = name && name->size() <= 64 && is_made_of(name->substr(0, 1), "") &&
                      is_made_of(*name, "-_.");
    return fits ? name : std::nullopt;
  }

  static std::string expected() {
    return "a name of up to 64 ASCII letters, digits, '-', '_' and '.', starting with a letter or "
           "digit";
  }
};

struct address_form {
  using type = address;

  static std::optional<type> parse(const value& given) {
    const auto text = any_text::parse(given).value_or("");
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

  static std::string expected() {
    return R"("host:port" with a port from 1 to 65535, such as "hub:7000" or "[::1]:7000")";
  }

  static value show(const type& where) { return to_string(where); }
};

struct device_form {
  using type = device_request;
  using enum device_request::kind;

  static std::optional<type> parse(const value& given) {
    const auto text = lower_case(any_text::parse(given).value_or(""));
    if (text == "auto")
      return type{.wanted = automatic};
    if (text == "cpu")
      return type{.wanted = cpu};
    if (text == "cuda")
      return type{.wanted = cuda};
    if (const auto gpu = text.starts_with("cuda:") ? small_number(text.substr(5)) : std::nullopt)
      return type{.wanted = cuda, .gpu = *gpu};
    return std::nullopt;
  }

  static std::string expected() { return R"("auto", "cpu", "cuda" or a GPU such as "cuda:1")"; }

  static value show(const type& request) {
    if (request.wanted == cuda)
      return fmt::format("cuda:{}", request.gpu);
    return std::string(request.wanted == cpu ? "cpu" : "auto");
  }
};

node read_node(const section& keys) {
  const whole actors{.max = workers_max};
  node result{.name = keys.get("name", name_form{}, ""), .table = keys.path()};
  result.servers.count = static_cast<int>(keys.get("servers", actors, 0));
  result.workers.count = static_cast<int>(keys.get("workers", actors, 0));
  result.peers.count = static_cast<int>(keys.get("peers", whole{.max = peers_max}, 0));
  result.reach_at = keys.per_node().find("address", address_form{});
  result.listen_at = keys.per_node().find("listen", address_form{});
  result.device = keys.per_node().get("device", device_form{}, {});
  if (!keys.has("name"))
    keys.refuse("name", R"(is missing; give each node one, such as name = "hub")");
  if (result.servers.count + result.workers.count + result.peers.count == 0)
    keys.refuse("workers",
                "this node runs nothing; give it `servers = 1`, `workers = 1` or `peers = 1`");
  if (result.listen_at && !result.reach_at)
    keys.refuse("listen", "needs `address` too, which is where the other nodes dial; add it");
  return result;
}

/// Gives `next` the ranks after those of `last`.
void number(const section& keys, const node& last, node& next) {
  for (const auto& [key, ranks, limit] : {std::tuple{"servers", &node::servers, servers_max},
                                          {"workers", &node::workers, workers_max},
                                          {"peers", &node::peers, peers_max}}) {
    (next.*ranks).first = (last.*ranks).end();
    if ((next.*ranks).end() <= limit)
      continue;
    keys.refuse(key, fmt::format("makes over {} {}; use fewer", limit, key));
    (next.*ranks).count = 0;
  }
}

void check_roles(document& file, const std::vector<node>& nodes) {
  const auto last = nodes.empty() ? node{} : nodes.back();
  if (nodes.empty())
    file.refuse("node", R"(is missing; add [[node]] with name = "hub", servers = 1, workers = 4)");
  if (last.peers.end() > 0 && last.servers.end() + last.workers.end() > 0)
    file.refuse("node", "peers train without servers or workers; keep one kind of cluster");
  if (last.peers.end() == 0 && last.servers.end() == 0)
    file.refuse("node", "no node runs a server; add `servers = 1` to one");
  if (last.peers.end() == 0 && last.workers.end() == 0)
    file.refuse("node", "no node runs a worker; add `workers = 1` to one");
}

} // namespace

std::string to_string(const address& where) {
  return where.host.find(':') == where.host.npos ? fmt::format("{}:{}", where.host, where.port)
                                                 : fmt::format("[{}]:{}", where.host, where.port);
}

simulated_machine read_machine(const section& keys, const simulated_machine& defaults) {
  return {.step_time = keys.get("step_time", time_span{}, defaults.step_time),
          .jitter = keys.get("jitter", below_one, defaults.jitter),
          .latency = keys.get("latency", time_span{.min = {}}, defaults.latency),
          .bytes_per_second = keys.get("bandwidth", data_rate{}, defaults.bytes_per_second)};
}

std::vector<node> read_nodes(document& file, const simulated_machine& machine) {
  std::vector<node> nodes;
  std::set<std::string> names;
  for (const auto& keys : file.tables("node")) {
    auto pattern = read_node(keys);
    const auto own_machine = file.table(keys.path_of("simulation")).per_node();
    pattern.machine =
        read_machine(own_machine.only_with(keys.has("simulation"), "its table"), machine);
    const auto count = keys.find("count", whole{.min = 1, .max = workers_max});
    if (count > 1 && pattern.reach_at)
      keys.refuse("address",
                  "cannot be shared by `count` nodes; remove it, as workers need none, or give "
                  "each node with a server or peers its own table");
    for (int index = 0; index < count.value_or(1) && nodes.size() <= 2 * size_t{workers_max};
         ++index) {
      auto next = pattern;
      if (count) {
        next.group = pattern.name;
        next.name = fmt::format("{}-{}", pattern.name, index);
      }
      if (!names.insert(lower_case(next.name)).second)
        keys.refuse("name", fmt::format("there is another node {}; rename one", next.name));
      number(keys, nodes.empty() ? node{} : nodes.back(), next);
      nodes.push_back(std::move(next));
    }
  }
  check_roles(file, nodes);
  return nodes;
}

} // namespace starling::config
