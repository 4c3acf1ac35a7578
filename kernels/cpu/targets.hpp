#pragma once

// To be included before Highway. The shared maths uses operators, which the vectors of SVE and RVV
// lack; such processors get NEON or plain code.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
