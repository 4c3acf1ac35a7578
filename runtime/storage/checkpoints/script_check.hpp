#pragma once

#include <starling/runtime/storage/folder/node_store.hpp>

namespace starling {

/// For an application that has not said whether to resume. Throws `config::error` if the folder's
/// checkpoints were saved under another `script`: a script is mended to be rid of what it did.
void check_script_is_unchanged(const config::cluster& cluster, const config::node& self,
                               script_digests script);

/// Of the running program and its arguments.
script_digests digests_of_this_program();

} // namespace starling
