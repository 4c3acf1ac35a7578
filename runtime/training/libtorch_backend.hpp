#pragma once

#include <starling/runtime/training/data/built_in.hpp>
#include <starling/runtime/training/data/tensor_files.hpp>
#include <starling/runtime/training/models/devices.hpp>
#include <starling/runtime/training/models/module_learner.hpp>

namespace starling {

/// For a program that is linked to LibTorch.
inline constexpr training_backend libtorch_backend{.load_dataset = load_dataset,
                                                   .read_training_file = read_training_file,
                                                   .read_test_file = read_test_file,
                                                   .make_module_learner = make_module_learner,
                                                   .gpus_of_libtorch = gpus_of_libtorch,
                                                   .configure_libtorch = configure_libtorch,
                                                   .libtorch_threads = libtorch_threads,
                                                   .adopt_trainer_threads = adopt_trainer_threads};

} // namespace starling
