#include <numeric>
#include <thread>

#include <cuda_runtime_api.h>

#include <starling/kernels/cuda/failure.hpp>
#include <starling/kernels/sparse.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/test/gpu_mock/machine.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::streams_tests {
namespace {

using namespace kernels;
using gpu_mock::calls_of;

constexpr device gpu{.gpu = 0};
constexpr device other_gpu{.gpu = 1};

/// Stands in for PyTorch on GPU 0.
struct application {
  explicit application(bool has_own_stream = true) {
    REQUIRE(cudaSetDevice(gpu.gpu) == cudaSuccess);
    if (has_own_stream)
      REQUIRE(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0) == cudaSuccess);
  }

  uintptr_t handle() const { return reinterpret_cast<uintptr_t>(stream); }

  void start_to_zero(tensor& values) const {
    REQUIRE(cudaMemsetAsync(values.mutable_data(), 0, values.size_bytes(), stream) == cudaSuccess);
  }

  float read(const tensor& values) const {
    float first = 0;
    REQUIRE(cudaMemcpyAsync(&first, values.data(), sizeof(first), cudaMemcpyDeviceToHost, stream) ==
            cudaSuccess);
    return first;
  }

  cudaStream_t stream = nullptr;
};

tensor settled_on_gpu(const floats& values) {
  const auto result = tensor_of(values).to(gpu);
  cuda::drain();
  return result;
}

/// Whether the application's graph capture is still valid after another thread has done `work`.
template <class Work>
bool capture_survives(const Work& work) {
  const application own;
  REQUIRE(cudaStreamBeginCapture(own.stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  std::thread(work).join();
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(own.stream, &graph);
  return cudaGetLastError() == cudaSuccess;
}

} // namespace

TEST_CASE("Starling waits for the application's stream when told to, and only then") {
  const application own(GENERATE(true, false));
  auto gradient = settled_on_gpu({3});
  own.start_to_zero(gradient);
  CHECK(norm(gradient) == 3);
  CHECK(calls_of([&] { cuda::wait_for(gpu, own.handle()); }).blocking_calls == 0);
  CHECK(norm(gradient) == 0);
}

TEST_CASE("the application's stream waits for Starling when told to, and only then") {
  const application own(GENERATE(true, false));
  auto weights = settled_on_gpu({3});
  assign(weights, {.size = 1, .indices = {0}, .values = {5}});
  CHECK(own.read(weights) == 3);
  CHECK(calls_of([&] { cuda::make_wait(gpu, own.handle()); }).blocking_calls == 0);
  CHECK(own.read(weights) == 5);
}

TEST_CASE("Starling's threads leave a graph capture valid") {
  double result = 0;
  // No other test has this size, so it takes an allocation as well as a wait.
  CHECK(capture_survives([&] { result = norm(tensor_of(floats(119 * 119, 1)).to(gpu)); }));
  CHECK(result == 119);
  CHECK(!capture_survives([] {
    void* block = nullptr;
    cudaMalloc(&block, 4);
  }));
}

TEST_CASE("a stream that captures a graph is refused") {
  const application own;
  REQUIRE(cudaStreamBeginCapture(own.stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  for (const auto order : {cuda::wait_for, cuda::make_wait})
    require_mention(message_of<cuda::failure>([&] { order(gpu, own.handle()); }),
                    "outside the capture");
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(own.stream, &graph) == cudaSuccess);
}

TEST_CASE("a thread keeps its device and its capture mode") {
  REQUIRE(cudaSetDevice(other_gpu.gpu) == cudaSuccess);
  CHECK(norm(tensor_of({3, 4}).to(gpu)) == 5);
  int current = -1;
  REQUIRE(cudaGetDevice(&current) == cudaSuccess);
  CHECK(current == other_gpu.gpu);
  auto mode = cudaStreamCaptureModeGlobal;
  REQUIRE(cudaThreadExchangeStreamCaptureMode(&mode) == cudaSuccess);
  CHECK(mode == cudaStreamCaptureModeGlobal);
}

TEST_CASE("work on the second GPU makes no context on the first") {
  auto& first = gpu_mock::the_machine().gpus[0];
  first.has_context = false;
  std::thread([] { top_k(tensor_of({3, 4}).to(other_gpu), 1); }).join();
  CHECK(!first.has_context);
}

TEST_CASE("a copy between GPUs comes after the source is written, and before it is reused") {
  tensor copied;
  const float* source_memory = nullptr;
  {
    const auto source = scaled(2, tensor_of({1, 2, 3}).to(gpu));
    source_memory = source.data();
    copied = source.to(other_gpu);
  }
  const std::array later{tensor::zeros(3, gpu), tensor::zeros(3, gpu)};
  REQUIRE((later[0].data() == source_memory || later[1].data() == source_memory));
  CHECK(norm(later[0]) == 0); // The first GPU runs ahead, as far as it may.
  CHECK(values_of(scaled(10, copied)) == floats{20, 40, 60});
}

TEST_CASE("an upload that is longer than the staging buffers arrives whole") {
  floats values(10'000'001);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto calls = calls_of([&] { CHECK((values_of(tensor_of(values).to(gpu)) == values)); });
  CHECK(calls.pageable_copies == 0);
}

TEST_CASE("all holders of a sent tensor share one copy on the host") {
  const std::vector<tensor> holders(3, settled_on_gpu({1, 2}));
  const auto calls = calls_of([&] {
    for (const auto& own : holders)
      CHECK(own.shared_on_host().values()[1] == 2);
  });
  CHECK(calls.downloads == 1);
  CHECK(calls.pageable_copies == 0);
}

} // namespace starling::test::streams_tests
