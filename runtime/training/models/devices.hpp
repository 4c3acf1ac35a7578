#pragma once

#include <starling/runtime/node/workload/training_backend.hpp>

namespace starling {

visible_gpus gpus_of_libtorch();

/// Loads LibTorch's CUDA half, if this machine has a driver for it. LibTorch looks for that half
/// only once, so this comes before its first operator.
void load_cuda_support();

/// For the whole process: how many threads LibTorch gives each trainer, and that cuDNN is to use
/// only algorithms that repeat their results.
void configure_libtorch(int threads);
int libtorch_threads();

/// A new thread ignores that number, and so computes other bits, until it has called this.
void adopt_trainer_threads();

} // namespace starling
