#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <starling/runtime/node/workload/dataset.hpp>

// The splits in which workers differ in what they see.

namespace starling {

/// The rows of each worker, for a split with label skew (Hsu, Qi and Brown, arXiv:1909.06335): each
/// class is cut among the workers in shares drawn from Dirichlet(alpha). It is drawn again while a
/// worker has under `rows_min`. Nothing if that keeps happening.
std::optional<std::vector<std::vector<int64_t>>> dirichlet_split(const dataset& data, int workers,
                                                                 double alpha, int64_t rows_min,
                                                                 uint64_t seed);

/// The rows of each worker, if each has one class: a class is cut into equal runs, and its last
/// worker takes what is left over. Nothing unless the workers are a multiple of the classes, and
/// each gets an example.
std::optional<std::vector<std::vector<int64_t>>> class_split(const dataset& data, int workers);

} // namespace starling
