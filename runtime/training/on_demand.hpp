#pragma once

#include <starling/runtime/node/workload/training_backend.hpp>

// The built-in and TorchScript models are a library of their own, libstarling_torch.so, which fits
// one release of PyTorch. It is loaded when a run first needs a model, so all else works with any
// PyTorch or none.

namespace starling {

/// What the library has. Its function `starling_torch_library` returns this.
struct torch_library {
  training_backend backend;
  void (*pool_torch_memory)();
};

/// Loads the library as needed. Throws `config::error` if it does not fit the PyTorch.
extern const training_backend on_demand_backend;

/// Names the folder of the package `torch`, or none if it is empty. Without this call, it is the
/// folder that a build outside pip has used.
void use_pytorch_in(std::filesystem::path folder);

/// Has LibTorch take its large blocks from Starling's pool, if it comes to be loaded.
void pool_torch_memory_on_demand();

/// The address of a C function of the library. Throws as `on_demand_backend` does.
void* torch_library_symbol(const char* name);

} // namespace starling
