#include <fmt/format.h>

#include <starling/actors/faults/fault.hpp>
#include <starling/config/text.hpp>

namespace starling {
namespace {

using enum fault_kind;
using target_index = std::map<std::string, std::vector<member>>;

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
      index[config::lower_case(node.name)].push_back(who);
      if (!node.group.empty())
        index[config::lower_case(node.group)].push_back(who);
      index[to_string(who)].push_back(who);
    }
  }
  return index;
}

std::set<member> read_targets(const config::section& keys, const target_index& index,
                              fault_kind kind) {
  std::set<member> everyone;
  std::vector<std::string> names;
  for (const auto& [name, members] : index) {
    everyone.insert(members.begin(), members.end());
    names.push_back(name);
  }
  const auto given = keys.find("targets", config::list_of<config::any_text>{.size_max = 100'000});
  auto targets = given ? std::set<member>() : everyone;
  for (const auto& name : given.value_or(std::vector<std::string>())) {
    const auto found = index.find(config::lower_case(name));
    if (found == index.end()) {
      keys.refuse("targets",
                  fmt::format("no actor or node is called {}; use {}", name,
                              config::nearest(name, names).value_or(config::listed(names))));
      break;
    }
    targets.insert(found->second.begin(), found->second.end());
  }
  if (kind == slow)
    std::erase_if(targets, [](member who) { return who.kind == role::server; });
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
  result.targets = read_targets(keys, index, result.kind);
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

std::string name_of(fault_kind kind) {
  return kinds().at(static_cast<size_t>(kind)).name;
}

std::set<member> attackers_in(const fault_plan& faults) {
  std::set<member> attackers;
  for (const auto& next : faults)
    if (next.kind == fault_kind::attack)
      attackers.insert(next.targets.begin(), next.targets.end());
  return attackers;
}

int count_of(role kind, const std::set<member>& members) {
  return static_cast<int>(std::ranges::count(members, kind, &member::kind));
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
