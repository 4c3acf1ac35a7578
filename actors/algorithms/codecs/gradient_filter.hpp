#pragma once

#include <starling/actors/algorithms/codecs/compression.hpp>
#include <starling/actors/algorithms/codecs/fragment_codec.hpp>
#include <starling/actors/algorithms/optimizers/step_settings.hpp>

namespace starling {

/// What one gradient leaves for the next. Its tensors are never written again, and an empty one
/// stands for zeros.
struct carry {
  tensor momentum;
  tensor residual; ///< What the codec has left out so far.
  /// Of the last gradient. Both tensors are per example, so a batch of another size rescales them.
  int64_t examples = 0;
};

/// What a worker does to a gradient before it sends it: clip, decay, momentum, error feedback and
/// the codec. With top-k that is Deep Gradient Compression (Lin et al., ICLR 2018).
class gradient_filter {
public:
  struct input {
    tensor gradient;
    tensor parameters; ///< Only if the filter `needs_parameters`.
    int64_t examples = 0;
    std::span<const kernels::segment> decay; ///< If any, in place of one rate for all.
    tensor room; ///< For the new residual, if the filter `packs_in_one_pass`.
  };

  struct result {
    tensor payload;
    carry after;
  };

  gradient_filter(config::worker_table keys, const compression::settings& settings,
                  size_t parameters);

  bool needs_parameters() const { return decay_ != 0; }
  bool packs_in_one_pass() const { return packer_.has_value(); }
  const compression& codecs() const { return codecs_; }

  /// A non-finite gradient gives a payload for the server to count as that, and leaves the carry as
  /// it was. If a residual is what overflows, the carry is dropped.
  result apply(const carry& before, const input& given) const;

  /// Returns a payload that the server did not use to the residual.
  void take_back(carry& state, const tensor& payload) const;

private:
  float residual_factor(const carry& before, const input& given) const;
  tensor direction(const carry& before, const input& given) const;
  tensor with_residual(const tensor& direction, const carry& before, const input& given) const;

  config::worker_table keys_;
  compression codecs_;
  float decay_;
  bool keeps_residual_;
  bool is_residual_fading_;
  std::optional<fragment_codec> packer_; ///< The upload's codec, if it has error feedback built in.
};

} // namespace starling
