#include <starling/runtime/training/libtorch_backend.hpp>
#include <starling/runtime/training/models/torch_memory.hpp>
#include <starling/runtime/training/on_demand.hpp>

extern "C" const starling::torch_library* starling_torch_library() {
  static constexpr starling::torch_library library{
      .backend = starling::libtorch_backend, .pool_torch_memory = starling::pool_torch_memory};
  return &library;
}
