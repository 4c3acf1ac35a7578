#include <cmath>
#include <numeric>

#include <starling/actors/algorithms/aggregation/spread.hpp>

namespace starling::robust {
namespace {

using kernels::matrix;

struct eigenpair {
  double value;
  std::vector<double> vector;
};

struct rotation {
  double cosine;
  double sine;

  void turn(double& a, double& b) const {
    const double turned = cosine * a - sine * b;
    b = sine * a + cosine * b;
    a = turned;
  }
};

/// Zeroes a[p][q] by a rotation in that plane, which also turns the rows of `basis`.
void eliminate(matrix& a, matrix& basis, size_t p, size_t q) {
  const double theta = (a[q][q] - a[p][p]) / (2 * a[p][q]);
  const double tangent =
      std::copysign(1.0, theta) / (std::abs(theta) + std::sqrt(theta * theta + 1));
  const double cosine = 1 / std::sqrt(tangent * tangent + 1);
  const rotation by{.cosine = cosine, .sine = tangent * cosine};
  for (size_t i = 0; i < a.size(); ++i) {
    by.turn(a[p][i], a[q][i]);
    by.turn(basis[p][i], basis[q][i]);
  }
  for (auto& row : a)
    by.turn(row[p], row[q]);
}

/// Of a positive semi-definite matrix, by Jacobi's method. Power iteration would be cheaper, but
/// whoever sends the rows could slow it down by bringing the top two eigenvalues together.
eigenpair top_eigenpair(matrix a) {
  constexpr int sweeps_max = 50; // It converges quadratically, in ten or so.
  const size_t size = a.size();
  matrix basis(size, std::vector<double>(size));
  double negligible = 0;
  for (size_t i = 0; i < size; ++i) {
    basis[i][i] = 1;
    negligible += 1e-14 * std::abs(a[i][i]);
  }
  bool is_diagonal = false;
  for (int sweep = 0; sweep < sweeps_max && !is_diagonal; ++sweep) {
    is_diagonal = true;
    for (size_t p = 0; p < size; ++p) {
      for (size_t q = p + 1; q < size; ++q) {
        if (std::abs(a[p][q]) > negligible) {
          eliminate(a, basis, p, q);
          is_diagonal = false;
        }
      }
    }
  }
  size_t top = 0;
  for (size_t i = 1; i < size; ++i)
    if (a[i][i] > a[top][top])
      top = i;
  return {.value = a[top][top], .vector = basis[top]};
}

/// (x_i − μ)·(x_j − μ), as in classical scaling. A row without a share plays no part, so it costs
/// no digits however far away it is.
matrix centred_gram(const matrix& distances, const kernels::mix& mean) {
  const size_t size = mean.size();
  std::vector<double> averages(size);
  double overall = 0;
  for (size_t i = 0; i < size; ++i) {
    for (const auto& other : mean)
      averages[i] += other.factor * distances[mean[i].row][other.row];
    overall += mean[i].factor * averages[i];
  }
  matrix gram(size, std::vector<double>(size));
  for (size_t i = 0; i < size; ++i)
    for (size_t j = 0; j < size; ++j)
      gram[i][j] = (averages[i] + averages[j] - overall - distances[mean[i].row][mean[j].row]) / 2;
  return gram;
}

} // namespace

spread widest_spread(const matrix& distances, const kernels::mix& mean) {
  // With the weights in W, the d × d covariance has the eigenvalues of the small √W·G·√W. For an
  // eigenvector u of that, its own is along Σ √w_j·u_j·(x_j − μ).
  const auto gram = centred_gram(distances, mean);
  auto weighted = gram;
  for (size_t i = 0; i < mean.size(); ++i)
    for (size_t j = 0; j < mean.size(); ++j)
      weighted[i][j] *= std::sqrt(mean[i].factor * mean[j].factor);
  auto [variance, direction] = top_eigenpair(std::move(weighted));
  for (size_t j = 0; j < mean.size(); ++j)
    direction[j] *= std::sqrt(mean[j].factor);
  spread result{.variance = variance};
  for (const auto& row : gram)
    result.offsets.push_back(std::inner_product(row.begin(), row.end(), direction.begin(), 0.0));
  return result;
}

} // namespace starling::robust
