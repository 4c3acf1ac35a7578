#pragma once

#include <starling/runtime/node/plan/model_description.hpp>
#include <starling/runtime/storage/safetensors/safetensors_shards.hpp>

// `[model] init`. A server or peer reads what trains. Frozen tensors are never sent, so each loop
// loads its own. Failures throw `std::runtime_error`, worded to follow the key.

namespace starling {

/// A tensor of an application's model that is not shared.
struct frozen_tensor {
  std::vector<std::string> names; ///< Several, if it is tied.
  std::vector<int64_t> shape;
  std::string type; ///< PyTorch's name for it.
  /// Copies values of that type into the application's tensor.
  std::function<void(std::span<char>)> load;
};

/// Loads each frozen tensor that the file has.
void load_frozen(const safetensors_shards& init, const std::vector<frozen_tensor>& frozen);

/// Checks on a loop's node, without reading values, that the file has all `shared` tensors, and
/// that its other tensors are `frozen`.
void check_init_fits(const safetensors_shards& init, const layout& shared,
                     const std::vector<frozen_tensor>& frozen);

/// A short digest of `model_description::frozen`.
std::string digest_of_frozen(const std::map<std::string, std::string>& frozen);

/// Loads the shared tensors. Any other tensor in the file must match a frozen one of the loops.
weights read_init_weights(const safetensors_shards& init, const model_description& model);

} // namespace starling
