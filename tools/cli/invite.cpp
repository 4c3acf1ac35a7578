#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/transport/admission/token.hpp>
#include <starling/runtime/transport/frames/frames.hpp>
#include <starling/tools/cli/admin_client.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {
namespace {

using nlohmann::json;

/// A run that has just been started may not listen yet.
constexpr auto start_up_time = std::chrono::seconds(2);

std::string group_to_invite_to(const config::cluster& cluster, const std::string& name) {
  std::vector<std::string> groups;
  groups.reserve(cluster.open_groups.size());
  for (const auto& group : cluster.open_groups)
    groups.push_back(group.first.group);
  if (groups.empty())
    throw config::error(
        "the file has no open group; add a [[node]] with `workers = 1` and `open = true`, and "
        "restart the run with --resume");
  if (name.empty() && groups.size() == 1)
    return groups.front();
  if (const auto* found = cluster.open_group_named(name))
    return found->first.group;
  throw config::error("--name: give an open group, which is " + config::listed(groups));
}

int64_t seconds_of(const std::string& time) {
  const config::time_span form{.min = std::chrono::seconds(1)};
  if (const auto parsed = form.parse(config::value(time)))
    return std::chrono::ceil<std::chrono::seconds>(*parsed).count();
  throw config::error("--expires: expected " + form.expected());
}

/// Any server may become the primary. Among peers, only the first admits.
std::vector<wire::contact> admitters_of(const admin_client& run) {
  std::vector<wire::contact> found;
  for (const auto& spec : run.cluster().nodes) {
    if (spec.servers.count == 0 && !spec.peers.contains(0))
      continue;
    const auto key = spec.table + ".address";
    if (!spec.reach_at)
      throw run.file().error_at(key, R"(is missing, and newcomers must dial it; add "host:port")");
    found.push_back({spec.name, settled(*spec.reach_at, run.file(), key)});
  }
  return found;
}

/// Returns when the token expires, by the clock of the node that has taken it.
int64_t register_token(const admin_client& run, const json& request) {
  using clock = std::chrono::steady_clock;
  const auto start = clock::now();
  // A backup may need so long to take over.
  for (const auto deadline = start + 3 * run.cluster().network.timeout + start_up_time;
       clock::now() < deadline; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    auto replies = run.ask_all();
    if (std::ranges::none_of(replies, &reply::has_come) &&
        (clock::now() > start + start_up_time || !std::ranges::all_of(replies, &reply::is_absent)))
      throw run.silence_of(replies);
    std::erase_if(replies, std::not_fn(&reply::has_come));
    for (auto& next : replies) {
      try {
        if (const auto answer = run.petition(next, request); answer.contains("expires"))
          return answer.at("expires");
      } catch (const wire::refusal& reason) {
        next.failure = reason.what();
        throw config::error(to_string(next));
      } catch (const std::runtime_error& failure) {
        logger().debug("node {}: {}", next.node->name, failure.what());
      }
    }
  }
  throw std::runtime_error(
      "no node of the run admits newcomers now; see `starling status`, and the servers' logs");
}

} // namespace

int invite_command(const options& given, const invite_options& wanted) {
  const admin_client run(given);
  const auto group = group_to_invite_to(run.cluster(), wanted.group);
  const auto& certificates = run.cluster().network.certificates;
  if (!certificates)
    throw run.file().error_at("network.tls",
                              "is missing, and a token needs it; add the line [network.tls], run "
                              "`starling certs`, and restart the run with --resume");
  wire::token token{
      .secret = wire::random_bytes(wire::token::secret_bytes),
      .fingerprint = wire::fingerprint_of(
          wire::credential_files::in(*certificates, config::authority_name).certificate),
      .admitters = admitters_of(run)};
  token.expires = register_token(run, {{"invite",
                                        {{"digest", digest_of_secret(wire::to_hex(token.secret))},
                                         {"group", group},
                                         {"uses", wanted.uses},
                                         {"seconds", seconds_of(wanted.expires)}}}});
  fmt::print("{}\n", token.encode());
  return exit_finished;
}

} // namespace starling::cli
