#pragma once

#include <filesystem>
#include <memory>

#include <starling/config/cluster.hpp>
#include <starling/runtime/node/workload/placement.hpp>

namespace starling {

class learner;
struct dataset;
struct workload;

/// All that a node calls in runtime/training/, which has the built-in models and data. A node is
/// handed these functions, and so does not link LibTorch. Their declarations say what they do.
struct training_backend {
  dataset (*load_dataset)(const config::data_table&, uint64_t seed);
  dataset (*read_training_file)(const std::filesystem::path&);
  void (*read_test_file)(const std::filesystem::path&, dataset&);
  std::unique_ptr<learner> (*make_module_learner)(const workload&, const placement&);
  visible_gpus (*gpus_of_libtorch)();
  void (*configure_libtorch)(int threads);
  int (*libtorch_threads)();
  void (*adopt_trainer_threads)();
};

} // namespace starling
