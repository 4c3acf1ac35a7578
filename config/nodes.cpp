#include <fmt/format.h>
#include <fmt/ranges.h>

#include <starling/config/nodes.hpp>
#include <starling/config/text.hpp>

namespace starling::config {
namespace {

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
      return type{.wanted = cuda, .gpu = *gpu, .is_numbered = true};
    return std::nullopt;
  }

  static std::string expected() { return R"("auto", "cpu", "cuda" or a GPU such as "cuda:1")"; }

  static value show(const type& request) {
    if (request.wanted == cuda)
      return request.is_numbered ? fmt::format("cuda:{}", request.gpu) : "cuda";
    return std::string(request.wanted == cpu ? "cpu" : "auto");
  }
};

node read_node(const section& keys) {
  const whole actors{.max = workers_max};
  node result{.name = keys.get("name", name_form{}, ""), .table = keys.path()};
  result.servers.count = static_cast<int>(keys.get("servers", actors, 0));
  result.workers.count = static_cast<int>(keys.get("workers", actors, 0));
  result.peers.count = static_cast<int>(keys.get("peers", whole{.max = peers_max}, 0));
  result.device = keys.per_node().get("device", device_form{}, {});
  if (!keys.has("name"))
    keys.refuse("name", R"(is missing; give each node one, such as name = "hub")");
  if (result.servers.count + result.workers.count + result.peers.count == 0)
    keys.refuse("workers",
                "this node runs nothing; give it `servers = 1`, `workers = 1` or `peers = 1`");
  if (keys.has("listen") && !keys.has("address"))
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
    const address_key reach_at(keys, "address");
    const address_key listen_at(keys, "listen");
    const auto own_machine = file.table(keys.path_of("simulation")).per_node();
    pattern.machine =
        read_machine(own_machine.only_with(keys.has("simulation"), "its table"), machine);
    const auto count = keys.find("count", whole{.min = 1, .max = workers_max});
    if (count > 1 && keys.has("address") && !reach_at.has_index())
      keys.refuse("address",
                  "cannot be shared by `count` nodes; remove it, as workers need none, or number "
                  "it, as in \"host-{index}:7400\"");
    for (int index = 0; index < count.value_or(1) && nodes.size() <= 2 * size_t{workers_max};
         ++index) {
      auto next = pattern;
      next.reach_at = reach_at.at(count ? std::optional(index) : std::nullopt);
      next.listen_at = listen_at.at(count ? std::optional(index) : std::nullopt);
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

std::string outline_of(const std::vector<node>& nodes) {
  std::vector<std::string> tables;
  for (size_t index = 0; index < nodes.size(); ++index) {
    const auto& spec = nodes[index];
    if (index + 1 < nodes.size() && nodes[index + 1].table == spec.table)
      continue;
    tables.push_back(fmt::format("{}{} with {}", spec.group.empty() ? "" : "up to ", spec.name,
                                 spec.servers.count + spec.workers.count + spec.peers.count));
  }
  return fmt::format("{}", fmt::join(tables, ", "));
}

} // namespace starling::config
