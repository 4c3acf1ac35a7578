#pragma once

namespace starling {

/// Makes sure that a child which is forked without an exec, such as a DataLoader's, does not keep
/// this socket or locked file open. It would hold the node's port, name and folder past its death.
void keep_from_forks(int descriptor);

} // namespace starling
