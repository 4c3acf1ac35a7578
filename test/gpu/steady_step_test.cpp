#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/kernels/random.hpp>
#include <starling/kernels/update.hpp>
#include <starling/test/gpu_mock/machine.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::steady_step_tests {
namespace {

constexpr device gpu{.gpu = 0};

/// A server and its workers on one GPU, without their actors.
class training {
public:
  static constexpr int workers = 4;

  explicit training(const std::string& assignment)
      : given_(workers, {"protocol.kind=sync", "optimizer.momentum=0.9", assignment}),
        server_(given_.training, {tensor::zeros(size, gpu)}),
        filter_(given_.cluster.worker, given_.training.compressed, size) {}

  void take_steps(int count) {
    for (int step = 0; step < count; ++step) {
      for (int worker = 0; worker < workers; ++worker)
        push_from(worker);
      REQUIRE(server_.advance(workers));
    }
  }

private:
  static constexpr size_t size = 5000;

  void push_from(int worker) {
    floats gradient(size);
    std::ranges::generate(gradient, [&] { return static_cast<float>(draws_.normal()); });
    auto sent = filter_.apply(carries_.at(worker), {.gradient = tensor_of(gradient).to(gpu)});
    carries_.at(worker) = std::move(sent.after);
    server_.judge({.head = {member::worker(worker)},
                   .seq = server_.seq_due(worker),
                   .version = server_.version(),
                   .gradient = std::move(sent.payload),
                   .examples = 1},
                  workers);
  }

  settings given_;
  pipeline server_;
  gradient_filter filter_;
  std::array<carry, workers> carries_;
  random_stream draws_{1, "gradients"};
};

} // namespace

TEST_CASE("a steady step allocates nothing, and waits only for the results that the host needs") {
  const auto [assignment, waits] = GENERATE(table<std::string, int>({
      {"aggregation.rule=mean", 5},
      {"aggregation={rule='median', byzantine=1}", 6},
      {"compression={kind='local_topk', k=0.01}", 9},
      {"compression={kind='true_topk', k=0.01}", 7},
      {"compression={kind='sketch', k=0.01, columns=200}", 15},
      {"compression.kind=int8", 13},
      {"compression.kind=sign", 5},
  }));
  INFO(assignment);
  training run(assignment);
  run.take_steps(3);
  constexpr int steps = 40;
  const auto calls = gpu_mock::calls_of([&] { run.take_steps(steps); });
  CHECK(calls.allocations == 0);
  CHECK(calls.device_wide_waits == 0);
  CHECK(calls.default_stream_calls == 0);
  CHECK(calls.pageable_copies == 0);
  // The remainder is one wait for each 4 MiB of uploads.
  CHECK(calls.blocking_calls / steps == waits);
}

TEST_CASE("an update waits once, however many segments it has") {
  std::vector<kernels::segment> segments(50, {.size = 10});
  for (size_t index = 0; index < segments.size(); index += 2)
    segments[index].weight_decay = 0.1F;
  const auto zeros = tensor::zeros(500, gpu);
  tensor no_velocity;
  const auto step = [&] {
    CHECK(sgd_step({zeros, zeros, segments, 0.1}, kernels::sgd_parameters{}, no_velocity));
  };
  step(); // It fills the pool.
  CHECK(gpu_mock::calls_of(step).blocking_calls == 1);
}

} // namespace starling::test::steady_step_tests
