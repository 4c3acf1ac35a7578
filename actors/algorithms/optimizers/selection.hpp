#pragma once

#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/algorithms/optimizers/optimizer.hpp>

namespace starling {

/// `true_topk` and `sketch` (FetchSGD: Rothchild et al., ICML 2020). The steps of `inner`, without
/// their learning rate, add up in an error E. Only its k largest values reach the model, and they
/// are then cleared from E and from the momentum. Under a sketch, all of that but the model is
/// tables.
std::unique_ptr<optimizer> make_selecting_optimizer(std::unique_ptr<optimizer> inner,
                                                    const compression& codecs);

} // namespace starling
