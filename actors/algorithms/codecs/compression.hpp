#pragma once

#include <starling/actors/algorithms/codecs/codec.hpp>
#include <starling/config/cluster.hpp>
#include <starling/kernels/layout.hpp>

namespace starling {

/// What [compression] means for one model. Workers and servers make the same of it.
struct compression {
  /// All that is known before the size of the model is.
  struct settings {
    config::compression_table keys;
    uint64_t seed = 0;
    /// Weight decay at the server would make a sparse step dense, so it joins the gradient.
    bool decays_at_worker = false;
    float worker_decay = 0; ///< The cluster file's, if so.
    /// Whether a worker holds on to its model, and is sent only what has changed.
    bool sends_changes = false;
    /// Whether workers must be told which weights the server chose, to drop their momentum there.
    bool sends_masks = false;
    std::vector<slice> slices;                     ///< Of the tensors. None stands for one tensor.
    std::vector<kernels::sketch_cell> given_cells; ///< See `sketch_shape`.

    static settings of(const config::cluster& cluster);
    /// For the model with more tensors, of these sizes.
    settings with(std::span<const int64_t> added_sizes) const;
  };

  compression(const settings& given, size_t parameters);

  /// The factor, at most 1, that brings the norm of a gradient, or the one that its sketch
  /// estimates, down to `norm_max`.
  float clip_factor(const tensor& gradient, double norm_max) const;

  size_t k;
  std::optional<kernels::sketch_shape> sketch;
  size_t gradient_size; ///< As the server sees one.
  shared_codec upload;
  shared_codec download; ///< For differences of models. Null if the download is exact.
};

} // namespace starling
