// Plants each mistake that the mock is there to find.

#include <array>
#include <csignal>

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <starling/kernels/cuda/sparse.hpp>
#include <starling/kernels/tensor.hpp>
#include <starling/test/support/catch.hpp>

namespace starling::test::guards_tests {
namespace {

constexpr device gpu{.gpu = 0};

struct child_outcome {
  int signal = 0;
  std::string errors;
};

/// Runs `work` in a process of its own.
template <class Work>
child_outcome outcome_of(const Work& work) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    for (const int fatal : {SIGSEGV, SIGABRT})
      (void)std::signal(fatal, SIG_DFL); // Catch2 would report it.
    dup2(ends[1], STDERR_FILENO);
    work();
    _exit(0);
  }
  close(ends[1]);
  child_outcome outcome;
  for (char next = 0; read(ends[0], &next, 1) == 1;)
    outcome.errors += next;
  close(ends[0]);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  outcome.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  return outcome;
}

/// The back end trusts its callers, so this has a kernel write wherever it is told.
child_outcome outcome_of_write(float* target, uint32_t index, device where = gpu) {
  return outcome_of([&] {
    kernels::cuda::assign(target, {index}, {1}, where);
    kernels::cuda::drain();
  });
}

void require_fault(const child_outcome& outcome, std::string_view mistake) {
  require_mention(outcome.errors, mistake);
  REQUIRE(outcome.signal == SIGABRT);
}

} // namespace

TEST_CASE("a kernel that writes past the end of a tensor stops the process") {
  auto values = tensor::zeros(100, gpu);
  CHECK(outcome_of_write(values.mutable_data(), 99).signal == 0);
  const auto planted = outcome_of_write(values.mutable_data(), 100);
  require_fault(planted, "out of bounds: 4 bytes at offset 400 of a block of 400");
  require_mention(planted.errors, "scatter(");
}

TEST_CASE("a host that reads device memory gets SIGSEGV") {
  const auto read_from = [](const tensor& values) {
    return outcome_of([&] { std::cerr << *values.data(); });
  };
  CHECK(read_from(tensor::zeros(1, gpu).to({})).errors == "0");
  CHECK(read_from(tensor::zeros(1, gpu)).signal == SIGSEGV);
}

TEST_CASE("a kernel may use only aligned memory of its own GPU") {
  auto values = tensor::zeros(100, gpu);
  require_fault(outcome_of_write(values.mutable_data(), 0, {.gpu = 1}),
                "GPU 1 accessed the memory of GPU 0");
  require_fault(outcome_of_write(tensor::zeros(1).mutable_data(), 0), "accessed host memory");
  require_fault(outcome_of_write(reinterpret_cast<float*>(values.mutable_data<char>() + 2), 0),
                "misaligned");
}

} // namespace starling::test::guards_tests
