// Here and not in cuda/, since it compares the two back ends through the functions above them.

#include <array>
#include <map>
#include <mutex>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/cuda/failure.hpp>
#include <starling/kernels/random.hpp>
#include <starling/kernels/row_math.hpp>
#include <starling/kernels/sparse.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling::kernels::cuda {
namespace {

using trial_rows = std::array<tensor, 3>;

tensor sum_in_trial(const trial_rows& rows) {
  return weighted_sum(std::array{term{0.3F, rows[0]}, term{-1.7F, rows[1]}}).to({});
}

tensor median_in_trial(const trial_rows& rows) {
  return mean_of_ranks(row_set(rows), {.first = 1, .last = 1}).to({});
}

/// Runs kernels of three kinds, each of which is to give the same bits on a GPU as on the CPU.
bool agrees_with_cpu(device where) {
  constexpr size_t size = 1001; // Several blocks of threads, the last not full.
  random_stream draws(1, "trial");
  trial_rows on_cpu;
  trial_rows on_gpu;
  for (size_t row = 0; row < on_cpu.size(); ++row) {
    on_cpu[row] = tensor::uninitialized(size);
    for (float& value : std::span(on_cpu[row].mutable_data(), size))
      value = static_cast<float>(draws.uniform(-1, 1));
    on_gpu[row] = on_cpu[row].to(where);
  }
  return have_same_bits(sum_in_trial(on_gpu), sum_in_trial(on_cpu)) &&
         have_same_bits(median_in_trial(on_gpu), median_in_trial(on_cpu)) &&
         kernels::top_k(on_gpu[0], 10) == kernels::top_k(on_cpu[0], 10);
}

std::string try_kernels(device where) {
  try {
    return agrees_with_cpu(where) ? "" : "the GPU gave wrong results in a trial";
  } catch (const failure& flaw) {
    return flaw.cause();
  } catch (const std::exception& flaw) {
    return flaw.what();
  }
}

} // namespace

std::string obstacle(device where) {
  static std::mutex mutex;
  static std::map<int, std::string> known;
  const std::scoped_lock lock(mutex);
  if (!known.contains(where.gpu))
    known[where.gpu] = try_kernels(where);
  return known[where.gpu];
}

} // namespace starling::kernels::cuda
