#pragma once

#include <starling/runtime/node/workload/learner.hpp>

namespace starling {

/// A learner for the models that are LibTorch modules.
std::unique_ptr<learner> make_module_learner(const workload& task, const placement& where);

} // namespace starling
