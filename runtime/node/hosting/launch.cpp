#include <caf/actor_system.hpp>

#include <starling/runtime/node/admin/metrics_server.hpp>
#include <starling/runtime/node/hosting/credentials.hpp>
#include <starling/runtime/node/hosting/launch.hpp>
#include <starling/runtime/node/hosting/session.hpp>
#include <starling/runtime/node/hosting/threads.hpp>
#include <starling/runtime/node/plan/loading.hpp>
#include <starling/runtime/node/progress/recorder.hpp>
#include <starling/runtime/storage/checkpoints/owner_checkpoints.hpp>
#include <starling/runtime/storage/checkpoints/script_check.hpp>
#include <starling/runtime/storage/folder/own_files.hpp>
#include <starling/runtime/storage/folder/shared_results.hpp>
#include <starling/runtime/storage/safetensors/safetensors.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/transport/admission/lobby.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>

namespace starling {
namespace {

std::map<std::string, config::address> server_addresses(const plan& run,
                                                        const host_options& given) {
  std::map<std::string, config::address> addresses;
  for (const auto& hub : run.hubs()) {
    if (!given.is_supervised() && !hub.reach_at)
      throw run.file.error_at(
          hub.table + ".address",
          fmt::format(
              R"(is missing; the other nodes must know where {}, so add address = "host:port"{})",
              run.gossip ? "its peers are" : "the server is",
              hub.group.empty() ? "" : ", with {index} in it for each node's number"));
    addresses.emplace(
        hub.name, given.is_supervised()
                      ? config::address{"127.0.0.1", given.parent->port_of_hub(addresses.size())}
                      : settled(hub.reach_at.value(), run.file, hub.table + ".address"));
  }
  return addresses;
}

std::vector<file_descriptor> open_listeners(const config::node& self, const host_options& given) {
  std::vector<file_descriptor> listeners;
  if (given.is_supervised()) {
    listeners.push_back(given.parent->take_listener());
    return listeners;
  }
  const auto where = self.listen_at.value_or(self.reach_at.value());
  listeners = wire::listen_on(where);
  logger().info("node {} listens on {}{}", self.name, to_string(where),
                wire::is_loopback(where) ? ", which only this machine can reach" : "");
  return listeners;
}

/// For `starling status` and `control`, where no other node is to be reached. A file with TLS can
/// be tried out before it has certificates, but then takes no orders.
node_role lone_role(const plan& run, std::vector<config::node> hosted, const run_folder& folder,
                    const host_options& given) {
  node_role part{.hosted = std::move(hosted)};
  const auto first = run.hubs().front();
  if (given.simulated || (given.system != nullptr && !given.system->has_middleman()) ||
      !has_certificate(run.cluster, first))
    return part;
  part.tls = credentials_of(run.file, run.cluster, first);
  part.local_listener = wire::listen_locally(folder.own());
  return part;
}

std::string digest_of_facts(const std::vector<wire::fact>& facts) {
  sha256 digest;
  for (const auto& [name, value] : facts)
    if (!wire::is_about_model(name)) // A server may not know the model yet.
      digest.add(fmt::format("{}={}\n", name, value));
  return digest.digest().substr(0, 16);
}

run_signature signature_of_node(const plan& run) {
  std::vector<wire::fact> hubs;
  for (const auto& spec : run.cluster.nodes)
    if (spec.owners().count > 0)
      hubs.push_back({spec.name, spec.reach_at ? to_string(*spec.reach_at) : ""});
  return {digest_of_facts(run.facts()), digest_of_facts(hubs), absolute(run.file.file())};
}

std::shared_ptr<node_store> store_of(const plan& run, const config::node& self,
                                     const host_options& given) {
  const auto group = given.is_supervised() ? "" : self.shared_identity();
  std::vector<config::node> places;
  for (const auto& spec : run.cluster.nodes)
    if (!group.empty() && spec.group == group && spec.name != self.name)
      places.push_back(spec);
  const int liars = run.gossip ? run.gossip->liars : run.cluster.replication.byzantine;
  return std::make_shared<node_store>(run.cluster.run.out, self, liars, given.script,
                                      std::move(places));
}

/// A supervisor has claimed and checked the folder for all its children.
run_folder open_folder(const plan& run, const config::node& self, const host_options& given) {
  const bool is_own = !given.is_supervised();
  run_folder folder(run.cluster, {self},
                    is_own ? std::optional(signature_of_node(run)) : std::nullopt,
                    store_of(run, self, given));
  if (is_own)
    folder.check_writable(run.cluster, {self}, run.file.file());
  copy_log_to(folder.log());
  if (given.loop)
    given.loop->mailbox->keep_state_in(folder.store());
  return folder;
}

/// Returns how the wait has ended, if not with a model.
std::optional<ending> learn_model(plan& run, const node_role& part, const host_options& given) {
  if (given.resume)
    if (auto saved = checkpointed_model(run.cluster)) {
      run.adopt(std::move(*saved));
      return std::nullopt;
    }
  auto heard = await_description(run, part, given);
  if (auto* end = std::get_if<ending>(&heard))
    return std::move(*end);
  run.adopt(std::get<model_description>(std::move(heard)));
  return std::nullopt;
}

ending run_hub(plan& run, const config::node& self, host_options given) {
  node_role part{.hosted = {self}};
  const bool is_alone = run.cluster.nodes.size() == 1;
  if (!is_alone) {
    part.addresses = server_addresses(run, given);
    if (const auto objection =
            given.is_supervised() ? std::nullopt : objection_to_listening(run, self))
      throw config::error(*objection);
    part.tls = credentials_of(run.file, run.cluster, self);
  }
  auto folder = open_folder(run, self, given);
  if (is_alone)
    part = lone_role(run, {self}, folder, given);
  else
    part.local_listener = wire::listen_locally(folder.own());
  // Its neighbours have gone, so it could only replace their result with a lesser one.
  if (run.gossip && given.resume && !is_alone &&
      has_finished(folder.summary(), run.training.steps)) {
    logger().info("the run in {} has finished already", folder.root().string());
    if (given.loop)
      given.loop->mailbox->assign({.values = load_safetensors(folder.model(), run.tensors),
                                   .step = run.training.steps,
                                   .what = assignment::purpose::finish});
    return {};
  }
  try {
    if (!is_alone)
      part.listeners = open_listeners(self, given);
  } catch (const std::runtime_error& failure) {
    record_failure(folder, failure.what());
    throw;
  }
  given.joins_live_run = prepare_results(run, {self}, folder, given);
  if (const auto end = run.lacks_model() ? learn_model(run, part, given) : std::nullopt) {
    record_ending(folder, *end);
    if (end->status == run_status::failed)
      throw std::runtime_error(end->reason);
    return *end;
  }
  if (run.external)
    warn_of_cautions(run);
  return host(run, std::move(part), folder, given);
}

ending run_workers(const plan& run, const config::node& self, const host_options& given) {
  const auto addresses = server_addresses(run, given);
  const auto tls = credentials_of(run.file, run.cluster, self);
  auto folder = open_folder(run, self, given);
  for (const auto& [name, where] : addresses)
    logger().info("node {} dials {}, for up to {}", self.name, to_string(where),
                  config::to_string(run.cluster.network.join_timeout));
  return host(run, {.hosted = {self}, .addresses = addresses, .tls = tls}, folder, given);
}

/// `if_exposed` is the objection to a port that other machines can reach without anyone's leave.
std::optional<config::error> objection_to_port(const plan& run, const auto& where,
                                               const std::string& key, const char* if_exposed) {
  const auto& network = run.cluster.network;
  try {
    if (where)
      settled(*where, run.file, key);
    if (!where || network.insecure || network.certificates || wire::is_loopback(*where))
      return std::nullopt;
  } catch (const config::error& unsettled) {
    return unsettled;
  } catch (const std::runtime_error& failure) {
    return run.file.error_at(key, fmt::format("{}; correct the name", failure.what()));
  }
  return run.file.error_at(key, if_exposed);
}

/// The port is served only once there is a model, by when older results may have been replaced.
void try_metrics_port(const plan& run, const run_folder& folder) {
  if (const auto objection = objection_to_metrics(run))
    throw config::error(*objection);
  if (!folder.has_rivals())
    open_metrics_port(run);
}

/// Whatever does not fit is refused while the earlier results are untouched.
void start_or_resume(plan& run, const std::vector<config::node>& hubs, const run_folder& folder,
                     const host_options& given) {
  folder.check_free(given.policy());
  if (given.resume && given.resumes_if_unfinished && given.loop)
    check_script_is_unchanged(run.cluster, hubs.front(), given.script);
  if (auto saved =
          given.resume && run.lacks_model() ? checkpointed_model(run.cluster) : std::nullopt)
    run.adopt(std::move(*saved));
  const bool resumes = given.resume && owner_checkpoints(run.cluster, run.facts(),
                                                         run.training.steps, hubs, folder.store())
                                           .resume();
  std::vector inputs{run.cluster.model.init};
  if (!resumes && !run.cluster.model.init.empty())
    run.with_init([&](const safetensors_shards& init) { inputs = init.files(); });
  folder.make_way(given.policy(), inputs);
  if (!is_users_file(folder.settings())) // Else it is the very file that is being run.
    write_text_file(folder.settings(), settings_text(run));
  auto& identity = *folder.store()->identity();
  if (given.simulated) // The same file gives the same results, to the byte.
    identity.propose(wire::parse_run_id(digest_of_facts(run.facts())).value());
  record_run_id(folder.root(), identity.claim().id);
}

} // namespace

std::optional<config::error> objection_to_listening(const plan& run, const config::node& spec) {
  return objection_to_port(run, spec.listen_at ? spec.listen_at : spec.reach_at,
                           spec.table + (spec.listen_at ? ".listen" : ".address"),
                           "other machines can reach this port, and whoever does can read and "
                           "poison the model; add [network.tls] and run `starling certs` or, on a "
                           "network that you trust, add `insecure = true` under [network]");
}

std::optional<config::error> objection_to_metrics(const plan& run) {
  return objection_to_port(run, run.cluster.metrics_at, "metrics.listen",
                           "other machines can reach this port; use localhost, or add "
                           "[network.tls] or `insecure = true` under [network]");
}

bool prepare_results(plan& run, const std::vector<config::node>& hubs, run_folder& folder,
                     const host_options& given) {
  if (run.cluster.metrics_at && !given.simulated)
    try_metrics_port(run, folder);
  const bool is_live = folder.enter([&] {
    if (!given.is_supervised())
      start_or_resume(run, hubs, folder, given);
  });
  if (const auto id = recorded_run_id(folder.root()))
    folder.store()->identity()->propose(*id);
  return is_live;
}

void settle_resuming(const plan& run, host_options& given) {
  const auto& out = run.cluster.run.out;
  given.resume |= given.resumes_if_unfinished && exists(out / "cluster.toml") &&
                  recorded_status(out / "summary.json") != run_status::finished;
}

std::unique_ptr<run_folder> prepare_cluster(plan& run, const host_options& given) {
  const auto hubs = run.hubs();
  // A simulation's bits must not depend on how many cores there are.
  settle_threads(run, given.simulated ? std::numeric_limits<int>::max() : run.cluster.trainers());
  for (const auto& spec : given.simulated ? std::vector{hubs.front()} : run.cluster.nodes)
    run.place(spec); // A missing GPU is reported once, and before any result is moved.
  auto folder = std::make_unique<run_folder>(run.cluster, hubs,
                                             run_signature{.file = absolute(run.file.file())},
                                             store_of(run, hubs.front(), given));
  folder->check_writable(run.cluster, run.cluster.nodes, run.file.file());
  copy_log_to(folder->log());
  prepare_results(run, hubs, *folder, given);
  return folder;
}

ending run_cluster(const plan& run, run_folder& folder, const host_options& given) {
  return host(run, lone_role(run, run.cluster.nodes, folder, given), folder, given);
}

ending run_node(plan& run, const std::vector<config::node>& candidates, const host_options& given) {
  const auto& first = candidates.front();
  run.place(first);
  if (first.owners().count > 0)
    return run_hub(run, first, given);
  // The server's node decides who holds a name, so a free place is found by asking for each.
  auto places = candidates;
  prefer_own_places(run.cluster.run.out, places);
  for (const auto& self : places) {
    try {
      return run_workers(run, self, given);
    } catch (const name_taken& refusal) {
      if (candidates.size() == 1)
        throw std::runtime_error(refusal.what());
    }
  }
  throw std::runtime_error(
      fmt::format("all {} nodes of {} are running already; stop one or, if one is frozen and locks "
                  "its folder, choose another --out",
                  candidates.size(), first.group));
}

} // namespace starling
