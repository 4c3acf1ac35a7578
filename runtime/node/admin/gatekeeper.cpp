#include <algorithm>
#include <random>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/run_identity.hpp>
#include <starling/runtime/transport/admission/admission.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling {
namespace {

using nlohmann::json;

constexpr size_t orders_max = 256;
constexpr size_t answers_max = 1024;

/// The keys that all nodes agree on, and a few that suit a newcomer too. No path is among them.
std::string settings_for_newcomers(const plan& run) {
  auto kept = run.file.in_force();
  std::erase_if(kept, [](const config::setting& next) {
    return !next.shared && !next.path.ends_with(".device") && next.path != "run.eval_every" &&
           next.path != "run.checkpoint_every" && next.path != "network.join_timeout";
  });
  return config::to_cluster_file(kept);
}

} // namespace

int64_t wall_time() {
  return std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
}

std::string digest_of_secret(const std::string& secret) {
  sha256 digest;
  digest.add(secret);
  return digest.digest();
}

gatekeeper::gatekeeper(const plan& run, settings given)
    : nodes_(std::make_shared<config::node_tables>(run.cluster)),
      settings_(std::move(given)),
      shared_settings_(settings_for_newcomers(run)),
      has_liars_(run.training.aggregation.faulty() > 0),
      saved_(read_admissions(settings_.file)) {
  // The nodes of a local run have no keys of their own to shut out.
  auto start = settings_.is_local_run && !settings_.is_resuming ? stored_admissions{} : saved_;
  if (!settings_.is_resuming || start.outline != outline_of(nodes_->nodes))
    start.rolls.clear();
  for (const auto& name : start.admitted.evicted)
    if (const auto spec = nodes_->node_named(name); spec && !spec->is_open)
      logger().warn("node {} has been evicted, as {} says; to let it in, give it another name",
                    name, settings_.file.string());
  desk_->change([&](auto& desk) {
    for (const auto& spec : settings_.hosted)
      for (int rank = spec.owners().first; rank < spec.owners().end(); ++rank)
        desk.records[rank] = {start.admitted, start.rolls[rank]};
  });
  review();
}

std::vector<admission_order> gatekeeper::review() {
  if (auto news = desk_->take_news()) {
    stored_admissions next;
    for (const auto& [rank, own] : news->records) {
      next.admitted.merge(own.admitted);
      if (own.roll != voter_roll{})
        next.rolls[rank] = own.roll;
    }
    next.outline = next.rolls.empty() ? "" : outline_of(nodes_->nodes);
    if (next != saved_) // Only this thread changes it.
      write_text_file(settings_.file, next.to_json());
    const std::scoped_lock lock(mutex_);
    saved_ = std::move(next);
    is_admitting_ = std::ranges::any_of(news->is_admitting, [](auto item) { return item.second; });
    for (auto& answer : news->answers) {
      if (!answer.node.empty())
        logger().info("node {} has been admitted", answer.node);
      answers_.push_back(std::move(answer));
    }
    while (answers_.size() > answers_max)
      answers_.pop_front();
  }
  const std::scoped_lock lock(mutex_);
  std::vector<admission_order> due;
  for (auto& [id, next] : std::exchange(orders_, {}))
    if (answer_to(id) == nullptr)
      due.push_back(std::move(next));
  return due;
}

const admission_answer* gatekeeper::answer_to(const std::string& id) const {
  const auto found = std::ranges::find(answers_, id, &admission_answer::id);
  return found == answers_.end() ? nullptr : &*found;
}

json gatekeeper::order(admission_order next) {
  next.time = wall_time();
  if (orders_.size() < orders_max)
    orders_.insert_or_assign(next.id, next);
  return {{"pending", true}};
}

// -- For operators --------------------------------------------------------------------------------

json gatekeeper::invite(const json& wish) {
  const std::scoped_lock lock(mutex_);
  const auto* group = nodes_->open_group_named(wish.at("group").get<std::string>());
  if (group == nullptr || !settings_.tls)
    throw std::runtime_error("it has no such open group under TLS; give the run's own file");
  if (settings_.is_local_run)
    throw std::runtime_error(
        "`starling run` keeps its nodes on this machine; start the run with `starling node`");
  const token_record token{.digest = wish.at("digest"),
                           .group = group->first.group,
                           .expires = wall_time() + wish.at("seconds").get<int32_t>(),
                           .uses = wish.at("uses").get<int32_t>()};
  if (has_liars_ && token.uses > 1)
    throw std::runtime_error(
        "aggregation.byzantine is above 0, and one liar with such a token could take many places; "
        "make a token of one use for each machine");
  const auto* answer = answer_to(token.digest);
  if (answer != nullptr && answer->objection)
    throw std::runtime_error(*answer->objection);
  if (answer != nullptr)
    return {{"expires", token.expires}};
  if (!is_admitting_)
    return {{"elsewhere", true}};
  std::random_device entropy;
  return order({.what = admission_order::kind::invite,
                .id = token.digest,
                .token = token,
                .nonce = std::uniform_int_distribution<uint64_t>()(entropy)});
}

json gatekeeper::evict(const std::string& node) {
  const std::scoped_lock lock(mutex_);
  const auto spec = nodes_->node_named(node);
  if (!spec)
    throw std::runtime_error("it has no such node; `starling status` lists them");
  if (saved_.admitted.is_evicted(spec->name))
    return {{"evicted", spec->name}};
  if (spec->is_open && settings_.tls && !settings_.is_local_run) {
    const auto& numbers = saved_.admitted.numbers;
    const auto given = std::ranges::find(numbers, spec->group, &group_numbering::group);
    if (given == numbers.end() || config::number_in_name(spec->name) >= given->next)
      throw std::runtime_error("no such node has joined; `starling status` lists them");
  }
  return order({.what = admission_order::kind::evict, .id = spec->name, .node = spec->name});
}

// -- For newcomers --------------------------------------------------------------------------------

std::string gatekeeper::answer_newcomer(std::string_view request, const std::string& certified) {
  try {
    return admit(json::parse(request), certified).dump();
  } catch (const json::exception&) {
    return R"({"error": "it does not understand; use the same release of Starling"})";
  } catch (const std::runtime_error& objection) {
    return json{{"error", objection.what()}}.dump();
  }
}

json gatekeeper::admit(const json& wish, const std::string& certified) {
  const std::scoped_lock lock(mutex_);
  const std::string key = wish.at("key");
  if (const auto known = wire::sponsored_identity::parse(certified)) {
    const auto sponsor = nodes_->node_named(known->sponsor);
    const auto spec = nodes_->node_named(known->node);
    if (!has_issued(known->admissions_id) && !is_admitting_)
      return {{"elsewhere", true}};
    if (has_issued(known->admissions_id) != true || !spec || !spec->is_open || !sponsor ||
        sponsor->is_open || sponsor->owners().count == 0)
      throw std::runtime_error("this machine's identity is from another run");
    if (is_evicted(spec->name))
      throw std::runtime_error(wire::eviction_of(spec->name));
    return welcome(spec->name, key);
  }
  const auto digest = digest_of_secret(wish.at("secret"));
  const auto id = digest_of_secret(digest + key);
  if (const auto* answer = answer_to(id)) {
    if (answer->objection)
      throw std::runtime_error(*answer->objection);
    return welcome(answer->node, key);
  }
  if (!is_admitting_)
    return {{"elsewhere", true}};
  // A wrong token gets no further than this. One that is spent may be so by this caller's own
  // order, which is then still on its way.
  if (const auto objection = saved_.admitted.objection_to(digest, wall_time());
      objection && std::ranges::count(under_way_, id) == 0)
    throw std::runtime_error(*objection);
  if (std::ranges::count(under_way_, id) == 0)
    under_way_.push_back(id);
  if (under_way_.size() > answers_max)
    under_way_.pop_front();
  return order({.id = id, .token = {.digest = digest}});
}

json gatekeeper::welcome(const std::string& node, const std::string& key) const {
  const wire::sponsored_identity identity{.node = node,
                                          .admissions_id = to_hex(saved_.admitted.ids.at(0))};
  auto addresses = json::object();
  for (const auto& [name, where] : settings_.addresses)
    addresses[name] = to_string(where);
  return {{"node", node},
          {"certificate",
           wire::sponsored_certificate(settings_.tls->own_files(), identity.own_name(), key)},
          {"authority", wire::certificates_in(settings_.tls->authority_file())},
          {"settings", shared_settings_},
          {"addresses", std::move(addresses)}};
}

bool gatekeeper::is_evicted(const std::string& node) const {
  const std::scoped_lock lock(mutex_);
  return saved_.admitted.is_evicted(node);
}

std::optional<bool> gatekeeper::has_issued(const std::string& admissions_id) const {
  const std::scoped_lock lock(mutex_);
  const auto& ids = saved_.admitted.ids;
  if (ids.empty())
    return std::nullopt;
  return std::ranges::count(ids, admissions_id, to_hex) > 0;
}

} // namespace starling
