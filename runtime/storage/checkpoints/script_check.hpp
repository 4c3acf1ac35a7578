#pragma once

#include <starling/runtime/storage/folder/node_store.hpp>

namespace starling {

/// For an application that has not said whether to resume. Throws `config::error` if the folder's
/// checkpoints were saved under another `script`: a user who has fixed a bug does not want to go on
/// from the weights that the bug produced.
void check_script_is_unchanged(const config::cluster& cluster, const config::node& self,
                               script_digests script);

/// The digests of the running executable and of its arguments.
script_digests digests_of_this_program();

} // namespace starling
