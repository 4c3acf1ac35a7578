#pragma once

#include <memory>

#include <starling/actors/protocol/observer.hpp>
#include <starling/actors/protocol/registrar.hpp>
#include <starling/actors/protocol/state_machine.hpp>

namespace starling {

/// Stands in for a server that has yet to learn the model from a worker. It only makes and spends
/// tokens, since the first worker of an open run needs one too.
std::unique_ptr<state_machine> make_lobby(identity own, registrar_setup admission);

} // namespace starling
