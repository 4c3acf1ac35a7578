#include <algorithm>

#include <starling/runtime/node/launch/credentials.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/system/shortage.hpp>
#include <starling/runtime/transport/tls/identity.hpp>

namespace starling {
namespace {

/// `starling run` lends the first node's certificate to the nodes of open groups that it starts.
wire::credential_files files_of_node(const config::cluster& cluster, const config::node& spec) {
  const auto& folder = cluster.network.certificates.value();
  auto own = wire::credential_files::in(folder, spec.name);
  if (spec.is_open && !exists(own.certificate)) {
    const auto is_owner = [](const config::node& other) { return other.owners().count > 0; };
    return wire::credential_files::in(folder, std::ranges::find_if(cluster.nodes, is_owner)->name);
  }
  const auto shared = files_of_group(folder, spec.group);
  const bool takes_shared =
      !spec.shared_identity().empty() && !exists(own.certificate) && exists(shared.certificate);
  return takes_shared ? shared : own;
}

} // namespace

wire::credential_files files_of_group(const std::filesystem::path& folder,
                                      const std::string& group) {
  return wire::credential_files::in(folder, group + ".group");
}

bool has_certificate(const config::cluster& cluster, const config::node& spec) {
  const auto& folder = cluster.network.certificates;
  return !folder || exists(files_of_node(cluster, spec).certificate);
}

std::shared_ptr<const wire::tls_context> credentials_of(const config::document& file,
                                                        const config::cluster& cluster,
                                                        const config::node& spec) {
  using std::filesystem::perms;
  const auto& folder = cluster.network.certificates;
  if (!folder)
    return nullptr;
  const auto authority = wire::credential_files::in(*folder, config::authority_name).certificate;
  const auto own = files_of_node(cluster, spec);
  require_descriptors(1, "to read the certificates");
  std::shared_ptr<const wire::tls_context> context;
  try {
    for (const auto& needed : {authority, own.certificate, own.key})
      if (!exists(needed))
        throw std::runtime_error(fmt::format(
            "{} is missing; copy it from where you ran `starling certs`, or run that if "
            "you never have",
            needed.string()));
    context = std::make_shared<wire::tls_context>(
        authority, own, cluster.is_open() && !spec.is_open && spec.owners().count > 0);
  } catch (const std::runtime_error& failure) {
    throw file.error_at("network.tls.dir", failure.what());
  }
  // These are only warnings, so that the other node also logs whom it has refused, and why.
  if (const auto doubt = context->doubt(); !doubt.empty())
    logger().warn("{} {}", own.certificate.string(), doubt);
  if (const auto objection =
          wire::objection_to_identity(context->identity(), spec.name, spec.shared_identity());
      objection && !spec.is_open)
    logger().warn("{}: {}", own.certificate.string(), *objection);
  if ((status(own.key).permissions() & perms::others_read) != perms::none)
    logger().warn("other users can read {0}; run chmod 600 {0}", own.key.string());
  return context;
}

} // namespace starling
