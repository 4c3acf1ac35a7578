#pragma once

#include <starling/runtime/node/hosting/options.hpp>

namespace starling {

/// For a server's node that has no model code. It waits until one worker has described the model in
/// its hello or, where workers may lie, until a majority have described the same. Meanwhile callers
/// are hung up on, and dial again. Returns an ending if no model is agreed on in time.
std::variant<model_description, ending> await_description(const plan& run, const node_role& part,
                                                          const host_options& given);

} // namespace starling
