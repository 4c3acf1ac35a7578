#pragma once

#include <optional>
#include <string>
#include <vector>

#include <starling/kernels/saved_state.hpp>

namespace starling {

/// The first and the last training losses of a run, which tell whether it has diverged while
/// staying finite.
class loss_trend {
public:
  /// NaN is a loss that was not reported.
  void add(double loss);

  /// Why a run that ended now would have failed, if it would.
  std::optional<std::string> divergence() const;

  void save(saved_state& out) const;
  void restore(const saved_state& in);

private:
  std::vector<double> first_;
  std::vector<double> last_;
};

} // namespace starling
