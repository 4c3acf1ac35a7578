#pragma once

#include <starling/config/cluster.hpp>
#include <starling/runtime/transport/tls/tls.hpp>

// Finding a process's key and certificates in the folder that [network.tls] names.

namespace starling {

wire::credential_files files_of_group(const std::filesystem::path& folder,
                                      const std::string& group);

/// Whether the node's own certificate is there, or its group's. True without TLS.
bool has_certificate(const config::cluster& cluster, const config::node& spec);

/// Null without TLS. Warns of a certificate that others will refuse, and throws `config::error` for
/// files that are missing or cannot be used.
std::shared_ptr<const wire::tls_context> credentials_of(const config::document& file,
                                                        const config::cluster& cluster,
                                                        const config::node& spec);

} // namespace starling
