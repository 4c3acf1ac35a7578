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
  /// Takes its values, in that type.
  std::function<void(std::span<char>)> load;
};

/// Loads those that the file has.
void load_frozen(const safetensors_shards& init, const std::vector<frozen_tensor>& frozen);

/// On a loop's node, from the names and shapes alone: the file has all `shared` tensors, and
/// nothing that is neither those nor `frozen`.
void check_init_fits(const safetensors_shards& init, const layout& shared,
                     const std::vector<frozen_tensor>& frozen);

/// Of the fingerprints that a description has.
std::string digest_of_frozen(const std::map<std::string, std::string>& frozen);

/// The shared tensors. Whatever else the file has must be what the loops have described as frozen.
weights read_init_weights(const safetensors_shards& init, const model_description& model);

} // namespace starling
