#pragma once

#include <starling/actors/algorithms/aggregation/stage.hpp>

// The rules that score each row by the sum of its squared distances to its n − f − 2 nearest other
// rows. They cost n²d.

namespace starling::robust {

/// The row of least score (Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017).
class krum_rule : public rule {
public:
  tensor apply(const row_set& rows, const context& round) const override;
  int rows_needed(int faulty) const override { return 2 * faulty + 3; }
};

/// The mean of the `m` rows of least score, by default n − f − 2, from the same paper.
class multi_krum_rule : public rule {
public:
  explicit multi_krum_rule(const config::section& keys);

  tensor apply(const row_set& rows, const context& round) const override;
  int rows_needed(int faulty) const override;

private:
  std::optional<int> kept_;
};

/// Bulyan (El Mhamdi, Guerraoui and Rouault, ICML 2018), over multi-Krum as in Garfield. It takes
/// t = n − 2f − 2 multi-Krum means, and removes the row of least score after each. The result is,
/// for each coordinate, the mean of the t − 2f of them nearest their upper median, so that no
/// coordinate can be far off while hiding in a small distance.
class bulyan_rule : public coordinate_rule {
public:
  tensor apply(const row_set& rows, const context& round) const override;
  int rows_needed(int faulty) const override { return 4 * faulty + 3; }
};

} // namespace starling::robust
