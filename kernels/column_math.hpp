// The maths of each column operation, written once for SIMD vectors and for CUDA threads.
//
// It is included as element_math.hpp is, after row_operations.hpp. Here `Lanes` holds doubles, in
// which no sum or difference of floats overflows. It has load (from floats), all, sqrt, abs, min,
// max and pick (by a comparison, between two values).

/// Brings a finite value within the range of a float. Any other becomes NaN.
template <class Lanes, class Values>
STARLING_ELEMENT Values saturated(Lanes x, Values values) {
  return x.min(x.max(values, x.all(-FLT_MAX)), x.all(FLT_MAX)) + x.all(0) * values;
}

template <class Lanes>
STARLING_ELEMENT auto reduce(Lanes x, const first_value_operation&, const column& values) {
  return x.load(values.by_row);
}

template <class Lanes>
STARLING_ELEMENT auto reduce(Lanes x, const deviation_operation&, const column& values) {
  auto sum = x.all(0);
  for (int row = 0; row < values.count; ++row)
    sum = sum + x.load(values.by_row + row * values.stride);
  const auto mean = sum / x.all(values.count);
  auto squares = x.all(0);
  for (int row = 0; row < values.count; ++row) {
    const auto offset = x.load(values.by_row + row * values.stride) - mean;
    squares = squares + offset * offset;
  }
  return saturated(x, x.sqrt(squares / x.all(values.count > 1 ? values.count - 1 : 1)));
}

template <class Lanes>
STARLING_ELEMENT auto reduce(Lanes x, const ranks_operation& op, const column& values) {
  // Starting from +0 hides the order of −0 and +0, on which instruction sets disagree.
  auto sum = x.all(0);
  for (int rank = op.first; rank <= op.last; ++rank)
    sum = sum + x.load(values.by_rank + rank * values.stride);
  return sum * x.all(1.0 / (op.last - op.first + 1));
}

template <class Lanes>
STARLING_ELEMENT auto reduce(Lanes x, const nearest_operation& op, const column& values) {
  const auto zero = x.all(0);
  const auto one = x.all(1);
  const auto center = reduce(x, op.center, values);
  // The nearest values have consecutive ranks, so the tightest such run tells how far they reach.
  auto reach = x.all(DBL_MAX);
  for (int rank = 0; rank + op.kept <= values.count; ++rank) {
    const auto low = x.load(values.by_rank + rank * values.stride);
    const auto high = x.load(values.by_rank + (rank + op.kept - 1) * values.stride);
    reach = x.min(reach, x.max(center - low, high - center));
  }
  auto sum = zero;
  auto places_left = x.all(op.kept);
  for (int row = 0; row < values.count; ++row) {
    const auto value = x.load(values.by_row + row * values.stride);
    const auto taken = x.pick(x.abs(value - center) < reach, one, zero);
    sum = sum + taken * value;
    places_left = places_left - taken;
  }
  // Of the values at that very distance, those of the first rows get the other places.
  for (int row = 0; row < values.count; ++row) {
    const auto value = x.load(values.by_row + row * values.stride);
    const auto taken = x.pick(x.abs(value - center) == reach, x.min(places_left, one), zero);
    sum = sum + taken * value;
    places_left = places_left - taken;
  }
  return sum * x.all(1.0 / op.kept);
}
