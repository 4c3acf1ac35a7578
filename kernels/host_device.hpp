#pragma once

// Marks a function that both the CPU and CUDA threads call, so that they get the same bits.
#ifdef __CUDACC__
#define STARLING_HOST_DEVICE __host__ __device__
#else
#define STARLING_HOST_DEVICE
#endif
