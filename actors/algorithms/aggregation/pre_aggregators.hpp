#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>

namespace starling::robust {

/// Nearest-neighbour mixing: each row becomes the mean of its n − f nearest rows, itself included.
/// That draws together honest rows whose data differ (Allouah, Farhadkhani, Guerraoui, Gupta, Pinot
/// and Stephan, AISTATS 2023).
class nnm : public pre_aggregator {
public:
  row_set apply(const row_set& rows, const context& round) const override;
  int rows_needed(int rows_after, int faulty) const override;
};

/// Shuffles the rows, and averages each run of `bucket_size`; the last may be short (Karimireddy,
/// He and Jaggi, ICLR 2022).
class bucketing : public pre_aggregator {
public:
  explicit bucketing(const config::section& keys);

  row_set apply(const row_set& rows, const context& round) const override;
  int rows_needed(int rows_after, int faulty) const override;
  int rows_made_from(int rows) const override { return (rows + size_ - 1) / size_; }
  bool keeps_senders() const override { return false; }

private:
  int size_;
};

/// Shortens each row that is longer than `max_norm`.
class clipping : public pre_aggregator {
public:
  explicit clipping(const config::section& keys);

  row_set apply(const row_set& rows, const context& round) const override;

private:
  std::optional<double> norm_max_; ///< By default, the median norm.
};

/// Adaptive robust clipping: shortens the ⌊2f(n − f)/n⌋ longest rows to the norm of the next
/// (Allouah, Guerraoui, Gupta, Jellouli, Rizk and Stephan, ICLR 2025).
class arc : public pre_aggregator {
public:
  row_set apply(const row_set& rows, const context& round) const override;
  int rows_needed(int rows_after, int faulty) const override;
};

} // namespace starling::robust
