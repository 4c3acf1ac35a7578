#pragma once

#include <starling/runtime/node/hosting/options.hpp>

namespace starling {

/// For a server's node that has no model code. It reads the hellos of those who dial it, and hangs
/// up, until one worker has described its model or, where they may lie, a majority the same. They
/// dial again, and then find the server. Returns an ending if that does not come about in time.
std::variant<model_description, ending> await_description(const plan& run, const node_role& part,
                                                          const host_options& given);

} // namespace starling
