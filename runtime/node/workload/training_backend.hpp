#pragma once

#include <filesystem>
#include <memory>

#include <starling/config/cluster.hpp>
#include <starling/kernels/device.hpp>

namespace starling {

class learner;
struct dataset;
struct workload;

/// Where a node computes. The two differ only if `auto` finds a GPU that just one of them can use:
/// in a build without nvcc, or with a PyTorch built for the CPU.
struct placement {
  device modules; ///< LibTorch's forward and backward passes.
  device kernels; ///< Starling's own: parameters, gradients and optimizer state.
};

/// All that a node calls in runtime/training/, which has the built-in models and data. A node is
/// handed these functions, and so does not link LibTorch. Their declarations say what they do.
struct training_backend {
  dataset (*load_dataset)(const config::data_table&, uint64_t seed);
  dataset (*read_training_file)(const std::filesystem::path&);
  void (*read_test_file)(const std::filesystem::path&, dataset&);
  std::unique_ptr<learner> (*make_module_learner)(const workload&, placement);
  placement (*place)(const config::device_request&);
  void (*configure_libtorch)(int threads);
  int (*libtorch_threads)();
  void (*adopt_trainer_threads)();
};

} // namespace starling
