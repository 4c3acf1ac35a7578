// The maths of each operation, written once for SIMD vectors and for CUDA threads.
//
// There is no include guard: a back end includes this inside its own namespace, once for each
// instruction set, after operations.hpp and after defining STARLING_ELEMENT as its function
// attributes. `Lanes` has load, store, all (a broadcast) and sqrt. Each function handles the lanes
// at index `i`, and returns a value that is finite only if everything that it wrote is.

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const finite_operation& op, size_t i) {
  return x.load(op.values + i);
}

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const sum_operation& op, size_t i) {
  // Starting from −0 makes a sum of one row an exact copy: +0 would turn a −0 into +0.
  auto sum = op.accumulate ? x.load(op.out + i) : x.all(-0.0F);
  for (int row = 0; row < op.row_count; ++row)
    sum = sum + x.all(op.factors[row]) * x.load(op.rows[row] + i);
  x.store(op.out + i, sum);
  return sum;
}

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const half_way_operation& op, size_t i) {
  const auto own = x.load(op.own + i);
  // Halved first, so that no two finite values overflow.
  const auto their_change = x.all(0.5F) * own - x.all(0.5F) * x.load(op.theirs + i);
  x.store(op.their_change + i, their_change);
  x.store(op.next + i, own - their_change);
  return their_change;
}

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const sgd_operation& op, size_t i) {
  const auto theta = x.load(op.theta + i);
  const auto gradient = x.all(op.gradient_factor) * x.load(op.gradient + i);
  auto direction = x.all(op.scale) * (gradient + x.all(op.weight_decay) * theta);
  if (op.velocity != nullptr) {
    const auto velocity =
        x.all(op.momentum) * x.load(op.velocity + i) + x.all(op.gradient_share) * direction;
    x.store(op.velocity + i, velocity);
    direction = op.looks_ahead
                    ? x.all(op.direction_weight) * direction + x.all(op.velocity_weight) * velocity
                    : velocity;
  }
  const auto next = theta - x.all(op.lr) * direction;
  x.store(op.next + i, next);
  return next;
}

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const adamw_operation& op, size_t i) {
  const auto gradient = x.all(op.gradient_factor) * x.load(op.gradient + i);
  const auto mean =
      x.all(op.beta1) * x.load(op.mean + i) + x.all(op.one_minus_beta1 * op.scale) * gradient;
  // The scale stays out of this moment, or the division below would cancel it.
  const auto square_mean = x.all(op.beta2) * x.load(op.square_mean + i) +
                           x.all(op.one_minus_beta2) * gradient * gradient;
  const auto decayed = x.load(op.theta + i) * x.all(1 - op.lr * op.scale * op.weight_decay);
  const auto next = decayed - x.all(op.lr / op.mean_correction) * mean /
                                  (x.sqrt(square_mean) / x.all(op.root_correction) + x.all(op.eps));
  x.store(op.mean + i, mean);
  x.store(op.square_mean + i, square_mean);
  x.store(op.next + i, next);
  // An infinite second moment leaves `next` finite, but would freeze this weight for good.
  return next + x.all(0) * square_mean;
}

template <class Lanes>
STARLING_ELEMENT auto element(Lanes x, const blend_operation& op, size_t i) {
  const auto theta = x.load(op.theta + i);
  const auto gradient =
      x.all(op.gradient_factor) * x.load(op.gradient + i) + x.all(op.weight_decay) * theta;
  const auto change =
      x.all(1 - op.scale) * x.load(op.previous_change + i) - x.all(op.lr * op.scale) * gradient;
  const auto next = theta + change;
  x.store(op.previous_change + i, change);
  x.store(op.next + i, next);
  return next;
}
