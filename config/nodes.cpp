#include <algorithm>
#include <charconv>
#include <cstdlib>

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
  result.is_open = keys.find("open", boolean{}).value_or(false);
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

void check_open_table(const section& keys, const node& pattern) {
  if (!pattern.is_open)
    return;
  if (pattern.servers.count > 0 || pattern.trainers().count != 1)
    keys.refuse("open",
                "each machine of an open group runs one worker or one peer; give it only "
                "`workers = 1` or `peers = 1`");
  if (keys.has("address"))
    keys.refuse("address", "the machines of an open group are not known yet; remove it");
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

simulated_machine read_own_machine(document& file, const section& node_keys, bool is_open,
                                   const simulated_machine& defaults) {
  const auto keys = file.table(node_keys.path_of("simulation"))
                        .per_node()
                        .only_with(node_keys.has("simulation"), "its table");
  auto machine = read_machine(keys, defaults);
  machine.lifetime = keys.only_with(is_open, "an open group")
                         .find("lifetime", time_span{.min = std::chrono::milliseconds(1)});
  return machine;
}

/// The tables of open groups come last, so that their ranks can go on without end.
std::vector<std::pair<section, node>> node_patterns(document& file) {
  std::vector<std::pair<section, node>> patterns;
  for (const auto& keys : file.tables("node"))
    patterns.emplace_back(keys, read_node(keys));
  std::ranges::stable_partition(patterns, [](const auto& item) { return !item.second.is_open; });
  return patterns;
}

void check_open_groups(document& file, const node_tables& tables) {
  for (const auto& spec : tables.nodes) {
    const auto stem = spec.name.substr(0, number_in_name(spec.name) ? spec.name.rfind('-') : 64);
    if (!spec.is_open && tables.open_group_named(stem) != nullptr)
      file.refuse(spec.table + ".name", "the open group " + stem + " needs that name; rename one");
  }
  if (tables.is_open() && tables.peers() > 0 && tables.listed_trainers() == 0)
    file.refuse("node",
                "open peers need a listed one to admit them; add a [[node]] with `peers = 1` and "
                "an `address`");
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
          .bytes_per_second = keys.get("bandwidth", data_rate{}, defaults.bytes_per_second),
          .lifetime = defaults.lifetime};
}

int node_tables::trainers_max() const {
  const auto is_unlimited = [](const open_group& group) { return !group.count; };
  if (std::ranges::none_of(open_groups, is_unlimited))
    return trainers();
  return peers() > 0 ? peers_max : workers_max;
}

const open_group* node_tables::open_group_named(std::string_view name) const {
  for (const auto& group : open_groups)
    if (lower_case(group.first.group) == lower_case(name))
      return &group;
  return nullptr;
}

// After the founders' ranks, the open groups take turns.
std::optional<node> node_tables::node_in(const open_group& group, int64_t number) const {
  const int64_t rank = number < group.founders()
                           ? group.first.trainers().first + number
                           : trainers() + (number - group.founders()) * std::ssize(open_groups) +
                                 (&group - open_groups.data());
  if (rank > ranks_max)
    return std::nullopt;
  auto found = group.first;
  found.name = fmt::format("{}-{}", found.group, number);
  (found.peers.count > 0 ? found.peers : found.workers).first = static_cast<int>(rank);
  return found;
}

std::optional<node> node_tables::node_named(std::string_view name) const {
  if (const auto number = number_in_name(name))
    if (const auto* group = open_group_named(name.substr(0, name.rfind('-'))))
      return node_in(*group, *number);
  const auto listed = std::ranges::find(nodes, lower_case(name),
                                        [](const node& spec) { return lower_case(spec.name); });
  return listed == nodes.end() ? std::nullopt : std::optional(*listed);
}

std::optional<node> node_tables::node_of_trainer(int rank) const {
  if (rank >= 0 && rank < trainers())
    return *std::ranges::upper_bound(
        nodes, rank, {}, [](const node& spec) { return spec.workers.end() + spec.peers.end(); });
  if (rank < 0 || !is_open())
    return std::nullopt;
  const auto [turn, place] = std::div(rank - trainers(), static_cast<int>(open_groups.size()));
  const auto& group = open_groups.at(place);
  return node_in(group, int64_t{group.founders()} + turn);
}

std::optional<int64_t> number_in_name(std::string_view name) {
  const auto digits = name.substr(name.rfind('-') + 1);
  int32_t number = -1;
  std::from_chars(std::to_address(digits.begin()), std::to_address(digits.end()), number);
  const bool is_plain = digits != name && number >= 0 && std::to_string(number) == digits;
  return is_plain ? std::optional<int64_t>(number) : std::nullopt;
}

node_tables read_nodes(document& file, const simulated_machine& machine) {
  node_tables result;
  auto& nodes = result.nodes;
  std::set<std::string> names;
  for (auto& [keys, pattern] : node_patterns(file)) {
    const address_key reach_at(keys, "address");
    const address_key listen_at(keys, "listen");
    pattern.machine = read_own_machine(file, keys, pattern.is_open, machine);
    const auto count = keys.find("count", whole{.min = 1, .max = workers_max});
    check_open_table(keys, pattern);
    if (count > 1 && keys.has("address") && !reach_at.has_index())
      keys.refuse("address",
                  "cannot be shared by `count` nodes; remove it, as workers need none, or number "
                  "it, as in \"host-{index}:7400\"");
    for (int index = 0; index < count.value_or(1) && nodes.size() <= 2 * size_t{workers_max};
         ++index) {
      auto next = pattern;
      const auto place = count ? std::optional(index) : std::nullopt;
      next.reach_at = reach_at.at(place);
      next.listen_at = listen_at.at(place);
      if (count || pattern.is_open) {
        next.group = pattern.name;
        next.name = fmt::format("{}-{}", pattern.name, index);
      }
      if (!names.insert(lower_case(next.name)).second)
        keys.refuse("name", fmt::format("there is another node {}; rename one", next.name));
      number(keys, nodes.empty() ? node{} : nodes.back(), next);
      if (next.is_open && index == 0)
        result.open_groups.push_back({.first = next, .count = count});
      nodes.push_back(std::move(next));
    }
  }
  check_roles(file, nodes);
  check_open_groups(file, result);
  return result;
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
