#include <starling/config/text.hpp>
#include <starling/runtime/node/launch/credentials.hpp>
#include <starling/runtime/node/launch/loading.hpp>
#include <starling/runtime/storage/folder/atomic_file.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/transport/tls/identity.hpp>
#include <starling/tools/cli/commands.hpp>

namespace starling::cli {
namespace {

namespace fs = std::filesystem;

struct holder {
  std::string identity;
  wire::credential_files files;
};

std::set<std::string> groups_named(const config::cluster& cluster,
                                   const std::vector<std::string>& names) {
  std::map<std::string, std::string> known;
  for (const auto& spec : cluster.nodes)
    if (const auto group = spec.shared_identity(); !group.empty())
      known.emplace(config::lower_case(group), group);
  std::set<std::string> found;
  for (const auto& name : names) {
    if (!known.contains(config::lower_case(name)))
      throw config::error(fmt::format(
          "--group {}: only a [[node]] with `count`, and nothing but workers, can share a "
          "certificate; name one of those",
          config::printable(name)));
    found.insert(known.at(config::lower_case(name)));
  }
  return found;
}

/// A group that has a key or a certificate keeps it, and its members need none of their own.
std::vector<holder> holders_in(const config::cluster& cluster, const fs::path& folder,
                               std::set<std::string> groups) {
  for (const auto& spec : cluster.nodes)
    if (const auto group = spec.shared_identity(); !group.empty())
      if (const auto files = files_of_group(folder, group);
          exists(files.certificate) || exists(files.key))
        groups.insert(group);
  std::vector<holder> all{
      {config::operator_name, wire::credential_files::in(folder, config::operator_name)}};
  for (const auto& group : groups)
    all.push_back({wire::identity_of_group(group), files_of_group(folder, group)});
  for (const auto& spec : cluster.nodes)
    if (!groups.contains(spec.shared_identity()) && !spec.is_open)
      all.push_back({spec.name, wire::credential_files::in(folder, spec.name)});
  return all;
}

void make_authority_in(const fs::path& folder, const wire::credential_files& authority) {
  if (create_directories(folder))
    permissions(folder, fs::perms::owner_all);
  for (const auto& item : fs::directory_iterator(folder))
    if (item.path().extension() == ".pem" && !exists(authority.key))
      throw config::error(fmt::format(
          "{} has certificates but no ca.pem, and a new authority would not match them; put ca.pem "
          "and ca.key back, or empty the folder",
          folder.string()));
  wire::make_authority(authority);
  fmt::print("made {}\n", authority.certificate.string());
}

void check_existing(const wire::credential_files& authority, const wire::credential_files& own) {
  if (!exists(own.key))
    logger().warn("{} has no key here; if that is lost, remove it and run this again",
                  own.certificate.string());
  else if (const auto doubt = wire::tls_context(authority.certificate, own).doubt(); !doubt.empty())
    logger().warn("{} {}", own.certificate.string(), doubt);
}

} // namespace

int certs_command(const options& given, const certs_options& wanted) {
  auto file = load_file(given.source);
  const bool is_on = file.has("network.tls");
  if (!is_on)
    file.set("network.tls={}");
  const auto cluster = config::read_cluster(file);
  file.check_values();
  if (!wanted.groups.empty() && file.has("aggregation.byzantine") &&
      file.table("aggregation").get("byzantine", config::whole{}, 0) > 0)
    throw file.error_at("aggregation.byzantine",
                        "one liar with a group's key could take all its places; leave out --group, "
                        "so that each node has a key of its own");
  const auto folder = cluster.network.certificates.value();
  const auto authority = wire::credential_files::in(folder, config::authority_name);
  const auto holders = holders_in(cluster, folder, groups_named(cluster, wanted.groups));
  if (std::error_code is_absent; !std::ranges::all_of(
          holders, [&](const holder& next) { return exists(next.files.certificate, is_absent); }))
    require_writable(folder / "", "name another folder as network.tls.dir");
  if (!exists(authority.certificate))
    make_authority_in(folder, authority);
  bool has_made_any = false;
  for (const auto& [identity, files] : holders) {
    if (exists(files.certificate)) {
      check_existing(authority, files);
      continue;
    }
    has_made_any = true;
    if (!exists(authority.key))
      throw config::error(fmt::format(
          "{} is missing, and {} is not here to make it; run this where that key is, or have your "
          "authority issue it with the common name {}",
          files.certificate.string(), authority.key.string(), identity));
    wire::issue_certificate(authority, files, identity, wanted.days);
    fmt::print("made {}\n", files.certificate.string());
  }
  fmt::print("{}\n", has_made_any
                         ? "Each machine needs ca.pem and its own .pem and .key; ca.key stays here."
                         : "made nothing, since each node or its group has a .pem");
  if (cluster.is_open() && has_made_any)
    fmt::print("The machines of an open group need only a token from `starling invite`.\n");
  if (!is_on)
    logger().warn("{} does not use them yet; add the line [network.tls]", given.source.file);
  return exit_finished;
}

} // namespace starling::cli
