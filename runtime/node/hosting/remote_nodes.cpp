#include <algorithm>
#include <random>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/node/hosting/remote_nodes.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling {
namespace {

/// Every peer keeps a connection to each. The workers of an open run find each other through them.
constexpr size_t relays_max = 3;

/// Beside the weights, in a job: a worker's momentum, or the state of the server's optimizer.
size_t models_of_state(const plan& run) {
  if (run.training.exchange.has_fragments && run.training.site == update_site::server)
    return 3;
  return run.training.workers_have_momentum ? 1 : 0;
}

/// The most that the tensors of one message from `other` to `self` can hold.
size_t tensor_bytes_max(const plan& run, const config::node& self, const config::node& other) {
  const auto sizes = sizes_of(run.tensors);
  const auto codecs = run.codecs();
  // A codec can be set up to take more than the values do.
  const size_t model = sizes.bytes() - sizes.parameters * sizeof(float) +
                       step_settings::bytes_max(run.training.parts) +
                       std::max({sizes.parameters * sizeof(float), codecs.upload->usual_bytes(),
                                 codecs.download ? codecs.download->usual_bytes() : 0});
  if (run.gossip)
    return model + sizeof(int64_t) * static_cast<size_t>(run.cluster.peers());
  const size_t loop = run.external ? run.external->state_bytes_max() : 0;
  const size_t mask = run.training.compressed.sends_masks ? 2 * sizes.parameters + 64 : 0;
  if (run.cluster.replication.kind != config::replication_kind::failover ||
      self.servers.count == 0 || other.servers.count == 0)
    return model * (1 + models_of_state(run)) + mask + loop;
  // A backup's copy has the model, the optimizer's and the rule's state, for each worker a momentum
  // or masks, a gradient that waits, and statistics, which grow with the spread of staleness.
  const auto workers = static_cast<size_t>(run.cluster.trainers_max());
  return model * (4 + 2 * workers) + workers * 8 * mask + workers * (size_t{16} << 20U) + loop;
}

/// Describes the other nodes of a run to the transport of one.
class remote_nodes : public wire::node_registry {
public:
  remote_nodes(const plan& run, const node_role& part)
      : nodes_(run.cluster),
        self_(part.hosted.front()),
        addresses_(part.addresses),
        gate_(part.gate),
        has_peers_(run.gossip != nullptr),
        is_local_run_(part.is_local_run),
        bytes_from_server_(bytes_max(run, {.servers = {.count = 1}})),
        bytes_from_trainer_(bytes_max(run, {})) {
    if (const auto own =
            part.tls ? wire::sponsored_identity::parse(part.tls->identity()) : std::nullopt)
      own_admissions_id_ = own->admissions_id;
    const auto listens = [&](const config::node& spec) { return addresses_.contains(spec.name); };
    const bool has_strangers = nodes_.is_open() && !is_local_run_;
    if (has_peers_ ? has_strangers || !std::ranges::all_of(nodes_.nodes, listens)
                   : has_strangers && run.training.lets_workers_own())
      for (const auto& spec : nodes_.nodes)
        if (listens(spec) && !spec.is_open && relays_.size() < relays_max)
          relays_.insert(spec.name);
  }

  bool is_relay() const { return relays_.contains(self_.name); }

  /// Nothing if the two have no business with each other.
  std::optional<wire::remote_node> describe(const config::node& other) const {
    const bool are_workers = self_.owners().count + other.owners().count == 0;
    const bool listens = addresses_.contains(other.name);
    if (other.name == self_.name ||
        (are_workers && !listens && !addresses_.contains(self_.name) && relays_.empty()))
      return std::nullopt;
    // Workers dial servers, and a server those before it. A peer dials whom it has something for,
    // and so does a worker that has fragments for another.
    const bool is_on_demand = has_peers_ || are_workers;
    const bool is_before = are_workers ? other.workers.first < self_.workers.first
                                       : other.owners().first < self_.owners().first;
    const bool dials =
        is_on_demand ? listens : other.servers.count > 0 && (self_.servers.count == 0 || is_before);
    return wire::remote_node{
        .name = other.name,
        .members = members_of(other),
        .dial_at = dials ? std::optional(addresses_.at(other.name)) : std::nullopt,
        .tensor_bytes_max = other.servers.count > 0 ? bytes_from_server_ : bytes_from_trainer_,
        .is_on_demand = is_on_demand,
        .yields = is_before,
        .group = other.shared_identity(),
        .is_relay = relays_.contains(other.name),
        .open_group = other.is_open ? other.group : "",
        .places = other.is_open ? nodes_.open_group_named(other.group)->count : std::nullopt};
  }

  std::optional<wire::remote_node> open_node_named(std::string_view name) const override {
    const auto spec = nodes_.is_open() ? nodes_.node_named(name) : std::nullopt;
    return spec && spec->is_open && spec->name == name ? describe(*spec) : std::nullopt;
  }

  std::optional<wire::remote_node> open_node_of(member who) const override {
    const auto spec = who.kind != role::server ? nodes_.node_of_trainer(who.rank) : std::nullopt;
    return spec && spec->is_open ? describe(*spec) : std::nullopt;
  }

  wire::admission vet(const std::string& node, const std::string& certified) const override {
    if (is_local_run_ && is_sponsor(certified)) // It has started that node itself.
      return {};
    const auto known = wire::sponsored_identity::parse(certified);
    if (!known || known->node != node || !is_sponsor(known->sponsor))
      return {
          fmt::format("the certificate is not one that the run has made for {}; use a token "
                      "with `starling join`",
                      node)};
    if (known->admissions_id == own_admissions_id_)
      return {};
    const auto is_ours = gate_ ? gate_->has_issued(known->admissions_id) : std::nullopt;
    if (!is_ours && nodes_.owners() > 1) // Another node may yet tell this one of it.
      return {.is_postponed = true};
    if (is_ours != true)
      return {fmt::format("{} has joined another run; get a token for this one", node)};
    return {};
  }

  bool is_evicted(const std::string& node) const override {
    return gate_ && gate_->is_evicted(node);
  }

private:
  size_t bytes_max(const plan& run, const config::node& other) const {
    return run.lacks_model() ? 0 : tensor_bytes_max(run, self_, other);
  }

  bool is_sponsor(const std::string& name) const {
    const auto spec = nodes_.node_named(name);
    return spec && !spec->is_open && spec->owners().count > 0;
  }

  config::node_tables nodes_;
  config::node self_;
  std::map<std::string, config::address> addresses_;
  std::shared_ptr<const gatekeeper> gate_;
  bool has_peers_;
  bool is_local_run_;
  size_t bytes_from_server_;
  size_t bytes_from_trainer_;
  std::optional<std::string> own_admissions_id_;
  std::set<std::string> relays_;
};

} // namespace

uint64_t fresh_identity() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

wire::endpoint_settings endpoint_settings_of(const plan& run, const node_role& part) {
  const auto& self = part.hosted.front();
  wire::endpoint_settings settings{.self = {.node = self.name, .instance = fresh_identity()},
                                   .tls = part.tls,
                                   .is_insecure = run.cluster.network.insecure,
                                   .timing = liveness_timing::of(run.cluster.network)};
  if (part.hosted.size() == run.cluster.nodes.size())
    return settings;
  settings.self.facts = run.facts();
  const auto others = std::make_shared<remote_nodes>(run, part);
  for (const auto& spec : run.cluster.nodes)
    if (auto other = spec.is_open ? std::nullopt : others->describe(spec))
      settings.remotes.push_back(std::move(*other));
  settings.registry = others;
  settings.is_relay = others->is_relay();
  settings.splices = run.gossip != nullptr;
  if (part.addresses.contains(self.name))
    settings.own_address = part.addresses.at(self.name);
  if (part.gate && run.cluster.is_open() && !self.is_open)
    settings.answer_newcomer = std::bind_front(&gatekeeper::answer_newcomer, part.gate);
  return settings;
}

} // namespace starling
