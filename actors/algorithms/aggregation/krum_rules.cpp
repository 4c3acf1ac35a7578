#include <algorithm>
#include <limits>

#include <starling/actors/algorithms/aggregation/geometry.hpp>
#include <starling/actors/algorithms/aggregation/krum_rules.hpp>

namespace starling::robust {
namespace {

/// Krum's scores. Each row's neighbours are chosen once: one that is removed is not replaced.
class scoreboard {
public:
  scoreboard(const row_set& rows, int faulty)
      : distances_(squared_distances(rows)), is_removed_(rows.count()) {
    for (int row = 0; row < rows.count(); ++row) {
      distances_[row][row] = never;
      neighbours_.push_back(least(distances_[row], rows.count() - faulty - 2));
    }
  }

  /// The remaining rows of least score, from the least up.
  std::vector<int> best(int count) const {
    std::vector<double> scores(distances_.size());
    for (size_t row = 0; row < scores.size(); ++row)
      scores[row] = is_removed_[row] ? never : score_of(row);
    return least(scores, count);
  }

  void remove(int row) { is_removed_[row] = true; }

private:
  static constexpr double never = std::numeric_limits<double>::infinity();

  double score_of(size_t row) const {
    double score = 0;
    for (const int neighbour : neighbours_[row])
      if (!is_removed_[neighbour])
        score += distances_[row][neighbour];
    return score;
  }

  matrix distances_;
  std::vector<std::vector<int>> neighbours_;
  std::vector<bool> is_removed_;
};

tensor mean_of_best(const row_set& rows, int faulty, int count) {
  return sum_of(rows, kernels::even_mix(scoreboard(rows, faulty).best(count)));
}

} // namespace

tensor krum_rule::apply(const row_set& rows, const context& round) const {
  return mean_of_best(rows, round.faulty, 1);
}

multi_krum_rule::multi_krum_rule(const config::section& keys)
    : kept_(keys.find("m", config::whole{.min = 1, .max = kernels::rows_max - 2})) {}

tensor multi_krum_rule::apply(const row_set& rows, const context& round) const {
  return mean_of_best(rows, round.faulty, kept_.value_or(rows.count() - round.faulty - 2));
}

int multi_krum_rule::rows_needed(int faulty) const {
  return std::max(2 * faulty + 3, kept_.value_or(1) + faulty + 2);
}

tensor bulyan_rule::apply(const row_set& rows, const context& round) const {
  const int count = rows.count() - 2 * round.faulty - 2;
  scoreboard scores(rows, round.faulty);
  std::vector<mix> means;
  for (int removed = 0; removed < count; ++removed) {
    const auto best = scores.best(rows.count() - round.faulty - 2 - removed);
    means.push_back(kernels::even_mix(best));
    scores.remove(best.front());
  }
  return mean_of_nearest(rows.mixed(means), {count / 2, count / 2}, count - 2 * round.faulty);
}

} // namespace starling::robust
