#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include <starling/config/text.hpp>
#include <starling/runtime/node/admin/gatekeeper.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/transport/admission/request.hpp>
#include <starling/tools/cli/enrolment.hpp>

namespace starling::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Asks the nodes in turn until one has the answer. Throws `wire::refusal` if one refuses.
json ask_admitters(const std::vector<wire::contact>& admitters, const wire::tls_context& tls,
                   const json& request, duration limit) {
  using clock = std::chrono::steady_clock;
  const auto is_shallow = [](int depth, json::parse_event_t /*event*/, json& /*part*/) {
    return depth <= 2;
  };
  const auto began = clock::now();
  bool has_told = false;
  for (duration pause = std::chrono::milliseconds(20);; std::this_thread::sleep_for(pause)) {
    std::vector<std::string> failures;
    for (const auto& [node, where] : admitters) {
      const auto name = fmt::format("node {} at {}", node, to_string(where));
      try {
        auto socket = wire::dial(where, wire::call_limit, wire::trust::everyone);
        auto answer =
            json::parse(wire::ask(std::move(socket), &tls, node, request.dump()), is_shallow);
        if (answer.contains("error"))
          throw wire::refusal(config::printable(answer.at("error").get<std::string>()));
        if (answer.contains("node"))
          return answer;
        failures.push_back(name + " cannot admit anyone yet");
      } catch (const wire::foreign_authority&) {
        throw wire::refusal(name + " is of another run, with another authority");
      } catch (const wire::refusal& reason) {
        throw wire::refusal(name + ": " + reason.what());
      } catch (const std::exception& failure) {
        failures.push_back(name + ": " + config::printable(failure.what()));
      }
    }
    const auto waited = clock::now() - began;
    if (waited > limit)
      throw std::runtime_error(fmt::format("waited {} to join ({}); check that the run is live",
                                           config::to_string(limit), fmt::join(failures, "; ")));
    if (waited > std::chrono::seconds(2) && !std::exchange(has_told, true))
      logger().warn("{}; trying for {}, though the run may have ended", fmt::join(failures, "; "),
                    config::to_string(limit));
    pause = std::min<duration>(pause * 3 / 2, std::chrono::seconds(2));
  }
}

/// Nothing that the run has sent becomes a path, but for a name that cannot leave the folder.
membership store(const json& welcome, const std::vector<wire::contact>& admitters,
                 const fs::path& key, const fs::path& folder) {
  membership own{.node = welcome.at("node")};
  if (!config::number_in_name(own.node) || own.node.size() > 64 ||
      !config::is_made_of(own.node, "-_."))
    throw std::runtime_error("the run has sent a name that no node can have");
  for (const auto& [name, where] : welcome.at("addresses").items())
    if (const auto address = config::parse_address(where))
      own.addresses[name] = *address;
  // The operator's addresses count for more than those that a server has for itself.
  for (const auto& [name, where] : admitters)
    own.addresses[own.admitters.emplace_back(name)] = where;
  const auto files = wire::credential_files::in(folder, own.node);
  write_text_file(wire::credential_files::in(folder, config::authority_name).certificate,
                  welcome.at("authority"));
  write_text_file(files.certificate, welcome.at("certificate"));
  write_text_file(settings_in(folder), welcome.at("settings"));
  fs::rename(key, files.key);
  own.write(folder);
  return own;
}

membership renew(const fs::path& folder, const membership& known,
                 const std::optional<wire::token>& token, duration limit) {
  const auto files = wire::credential_files::in(folder, known.node);
  const auto authority = wire::credential_files::in(folder, config::authority_name).certificate;
  if (token && token->fingerprint != wire::fingerprint_of(authority))
    throw wire::refusal("this machine's identity is from another run");
  std::vector<wire::contact> admitters;
  admitters.reserve(known.admitters.size());
  for (const auto& name : known.admitters)
    admitters.push_back({name, known.addresses.at(name)});
  admitters = token ? token->admitters : admitters;
  const auto welcome = ask_admitters(admitters, wire::tls_context(authority, files),
                                     {{"key", wire::public_key_in(files.key)}}, limit);
  return store(welcome, admitters, files.key, folder);
}

membership apply(const fs::path& folder, const wire::token& token, duration limit) {
  // The run decides, so this is only for one that has ended, or has forgotten the token.
  constexpr int64_t clock_error_max = 300;
  if (wall_time() - clock_error_max > token.expires)
    throw wire::refusal("the token has expired");
  const auto key = folder / "new.key";
  const json request{{"secret", wire::to_hex(token.secret)}, {"key", wire::public_key_in(key)}};
  return store(ask_admitters(token.admitters, wire::tls_context(token.fingerprint), request, limit),
               token.admitters, key, folder);
}

/// Locks the folders that no other process is using. The last is a new one.
std::vector<identity_folder> free_folders(const fs::path& all, bool& is_any_busy) {
  std::vector<identity_folder> found;
  for (int number = 0; found.empty() || exists(found.back().path / "member.json"); ++number) {
    const auto path = all / std::to_string(number);
    if (file_lock lock(path / "lock"); lock.try_take(file_lock::access::exclusive))
      found.push_back({path, std::move(lock)});
    else
      is_any_busy = true;
  }
  return found;
}

/// An earlier run may have had a node of the same name, whose files would pass for this one's.
void set_aside(const fs::path& out, const std::string& node) {
  if (const auto earlier = out / "nodes" / node; exists(earlier)) {
    create_directories(out / "previous");
    fs::rename(earlier, out / "previous" / fmt::format("{}-{}", node, wall_time()));
  }
}

} // namespace

identity_folder enrol(const fs::path& out, const std::optional<wire::token>& token,
                      duration limit) {
  const auto all = absolute(out) / "identities";
  require_writable(all / "");
  if (create_directories(all))
    permissions(all, fs::perms::owner_all);
  bool is_any_busy = false;
  auto folders = free_folders(all, is_any_busy);
  // A process that has just been killed, or another that is starting, may hold one for a moment.
  for (int tries = 0; !token && is_any_busy && folders.size() == 1 && tries < 50; ++tries) {
    folders.clear();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    folders = free_folders(all, is_any_busy);
  }
  if (!token && folders.size() == 1)
    throw config::error(
        fmt::format("STARLING_INVITE is not set, and {}; set it to a token from `starling invite`",
                    is_any_busy ? "other processes are using this machine's identities"
                                : "this machine has not joined from this folder or --out before"));
  std::vector<std::string> reasons;
  const auto succeeds = [&](identity_folder& folder, const auto& attempt) {
    try {
      folder.member = attempt();
      return true;
    } catch (const wire::refusal& reason) {
      if (std::ranges::count(reasons, reason.what()) == 0)
        reasons.emplace_back(reason.what());
      return false;
    }
  };
  for (auto& folder : folders)
    if (const auto known = membership::read(folder.path);
        known && succeeds(folder, [&] { return renew(folder.path, *known, token, limit); }))
      return std::move(folder);
  folders.erase(folders.begin() + 1, folders.end());
  if (auto& folder = folders.front();
      token && succeeds(folder, [&] { return apply(folder.path, *token, limit); })) {
    set_aside(out, folder.member.node);
    return std::move(folder);
  }
  throw config::error(fmt::format("cannot join: {}; get a new token with `starling invite`",
                                  fmt::join(reasons, "; ")));
}

} // namespace starling::cli
