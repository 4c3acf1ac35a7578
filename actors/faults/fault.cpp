#include <ranges>

#include <fmt/format.h>

#include <starling/actors/faults/fault.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

using enum fault_kind;
using target_index = std::map<std::string, member_set>;

constexpr size_t faults_max = 1000;

std::vector<config::choice<fault_kind>> kinds() {
  return {{"crash", crash},
          {"freeze", freeze},
          {"slow", slow, {"factor"}},
          {"drop", drop, {"probability"}},
          {"duplicate", duplicate, {"probability"}},
          {"delay", delay, {"delay"}},
          {"bandwidth", bandwidth, {"rate"}},
          {"partition", partition},
          {"attack", fault_kind::attack}};
}

/// Every name that `targets` may hold: of an actor, a node, or a `count` group of nodes.
target_index index_targets(const config::cluster& cluster) {
  target_index index;
  for (const auto& node : cluster.nodes) {
    for (const auto who : members_of(node)) {
      const config::rank_range own{.first = who.rank, .count = 1};
      index[config::lower_case(node.name)].insert(who.kind, own);
      if (!node.group.empty())
        index[config::lower_case(node.group)].insert(who.kind, own);
      index[to_string(who)].insert(who.kind, own);
    }
  }
  return index;
}

std::string advice_for_unknown(const std::string& name, const target_index& index) {
  const auto known = index | std::views::keys;
  const std::vector<std::string> names(known.begin(), known.end());
  return fmt::format("no actor or node is called {}; use {}", name,
                     config::nearest(name, names).value_or(config::listed(names)));
}

member_set read_targets(const config::section& keys, const target_index& index,
                        const member_set& everyone, fault_kind kind) {
  const auto given = keys.find("targets", config::list_of<config::any_text>{.size_max = 100'000});
  auto targets = given ? member_set() : everyone;
  for (const auto& name : given.value_or(std::vector<std::string>())) {
    const auto found = index.find(config::lower_case(name));
    if (found == index.end()) {
      if (!keys.has_refusal()) // Only the first is shown, and advice takes a pass over all names.
        keys.refuse("targets", advice_for_unknown(name, index));
      break;
    }
    targets.insert(found->second);
  }
  if (kind == slow) {
    member_set servers;
    servers.insert(role::server, {.count = config::servers_max});
    targets = targets.without(servers);
  }
  if (targets.empty())
    keys.refuse("targets", kind == slow
                               ? "only computing can be slowed; name a worker or a peer"
                               : "names nobody; name an actor or a node, or remove the key");
  if (kind == partition && targets == everyone)
    keys.refuse("targets",
                R"(a partition needs two sides; name one, as in targets = ["worker-0"])");
  return targets;
}

template <class Form>
Form::type required(const config::section& keys, const char* key, const Form& form) {
  if (!keys.has(key))
    keys.refuse(key, "is missing; give " + form.expected());
  return keys.find(key, form).value_or(typename Form::type{});
}

void read_attack(const config::section& table, const config::cluster& cluster, fault& result) {
  const auto keys = table.only_with(result.kind == fault_kind::attack, R"(kind = "attack")");
  const auto has_any = [&](role kind) { return count_of(kind, result.targets) > 0; };
  result.lie = starling::attack::read(keys);
  result.claimed_version =
      keys.only_with(has_any(role::worker), "workers").find("version", config::whole{});
  if (!keys.has("targets"))
    keys.refuse("targets", R"(is missing; say who attacks, as in targets = ["worker-0"])");
  if (has_any(role::server) && !result.lie.suits_servers())
    keys.refuse("attack", "is for workers only; take the servers out of `targets`");
  if (has_any(role::worker) && !result.lie.suits_workers())
    keys.refuse("attack", "is for servers only; take the workers out of `targets`");
  if (result.lie.flips_labels() && cluster.model.is_external())
    keys.refuse("attack",
                "only your loop sees its labels; flip them there, or choose another attack");
}

fault read_fault(const config::section& keys, const target_index& index,
                 const config::cluster& cluster) {
  fault result{.kind = keys.choose("kind", kinds()), .table = keys.path()};
  if (!keys.has("kind"))
    keys.refuse("kind", R"(is missing; say what goes wrong, such as kind = "crash")");
  result.targets = read_targets(keys, index, everyone_in(cluster), result.kind);
  result.at = keys.find("at", config::time_span{.min = {}});
  result.at_step = keys.find("at_step", config::whole{});
  result.lasts = keys.find("duration", config::time_span{});
  if (result.at && result.at_step)
    keys.refuse("at_step", "`at` also says when it begins; keep one of them");
  if (result.kind == slow)
    result.factor = required(keys, "factor", config::real{.min = 1, .max = 1e6});
  if (result.kind == drop || result.kind == duplicate)
    result.probability = required(keys, "probability", config::zero_to_one);
  if (result.kind == delay)
    result.delay = required(keys, "delay", config::time_span{});
  if (result.kind == bandwidth)
    result.bytes_per_second = required(keys, "rate", config::data_rate{});
  read_attack(keys, cluster, result);
  return result;
}

} // namespace

member_set everyone_in(const config::cluster& cluster) {
  member_set everyone;
  everyone.insert(role::server, {.count = cluster.servers()});
  everyone.insert(role::worker, {.count = cluster.workers()});
  everyone.insert(role::peer, {.count = cluster.peers()});
  return everyone;
}

member_set targets_of(fault_kind kind, const fault_plan& faults) {
  member_set targets;
  for (const auto& next : faults)
    if (next.kind == kind)
      targets.insert(next.targets);
  return targets;
}

std::set<member> attackers_in(const fault_plan& faults) {
  return targets_of(fault_kind::attack, faults).members();
}

fault_plan read_faults(config::document& file, const config::cluster& cluster) {
  const auto tables = file.tables("fault");
  if (tables.size() > faults_max)
    throw file.error_at("fault", fmt::format("there are over {}; use fewer", faults_max));
  const auto index = tables.empty() ? target_index() : index_targets(cluster);
  fault_plan faults;
  for (const auto& keys : tables)
    faults.push_back(read_fault(keys, index, cluster));
  return faults;
}

} // namespace starling
