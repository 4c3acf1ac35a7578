#pragma once

#include <optional>

#include <starling/config/registered.hpp>

namespace starling::config {

enum class codec_kind : uint8_t {
  none,
  local_topk,
  true_topk,
  sketch,
  sign,
  sparseloco,
  int8,
  int4,
  bf16,
  fp16,
  custom
};

/// How many values to keep: below 1 a fraction of them, else a count.
struct portion {
  double amount = 1;

  size_t of(size_t size) const;
};

struct compression_table {
  codec_kind kind = codec_kind::none;
  codec_kind download = codec_kind::none; ///< "exact" is none, and "topk" is local_topk.
  codec_kind values = codec_kind::none;   ///< Of those that top-k sends; none is float32.
  chosen<custom_codec> custom;
  portion k;
  portion download_k;
  int64_t rows = 5;
  int64_t columns = 1;
  int64_t block_size = 256;
  bool keeps_residual = false; ///< Error feedback at the workers.
  std::optional<int64_t> max_error_age;

  bool selects_at_server() const {
    return kind == codec_kind::true_topk || kind == codec_kind::sketch;
  }

  bool selects_at_workers() const {
    return kind == codec_kind::local_topk || kind == codec_kind::sparseloco;
  }

  /// Whether a step changes few weights.
  bool is_sparse() const { return selects_at_workers() || selects_at_server(); }

  bool has_sparse_download() const {
    return download == codec_kind::local_topk || download == codec_kind::sparseloco;
  }
};

/// Without those that are registered.
std::vector<choice<codec_kind>> built_in_codecs();

compression_table read_compression(const section& keys);

} // namespace starling::config
