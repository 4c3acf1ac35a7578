// A rule of your own in a real server, message by message. It needs no test framework.

#include <iostream>

#include "drop_longest.hpp"

#include <starling/testing.hpp>

namespace {

using floats = std::vector<float>;

constexpr auto one_liar_in_three = R"(
  run.steps = 3
  optimizer.lr = 1
  protocol.kind = "sync"
  aggregation = {rule = "drop_longest", byzantine = 1, quorum = 3}
  node = [{name = "all", servers = 1, workers = 3}]
  fault = [{kind = "attack", targets = ["worker-2"], attack = "reverse"}]
)";

floats gradient_of(const starling::testing::gradient_request& work) {
  return {work.rank == 0 ? 1.0F : 3.0F, 1};
}

void expect(bool holds, const char* what) {
  if (!holds)
    throw std::runtime_error(what);
}

} // namespace

int main() try {
  starling::register_rule({.name = "drop_longest", .aggregate = drop_longest});
  starling::testing::cluster run(one_liar_in_three, {0, 0}, gradient_of);

  for (int pushes = 0; pushes < 3; ++pushes) {
    expect(run.next("push") && run.steps() == 0, "the server waits for all three");
    run.deliver();
  }
  expect(run.parameters() == floats{-2, -1}, "it steps by the honest mean");

  run.next("push");
  run.drop();
  expect(run.finish().status == "finished", "a lost push is sent again");
  expect(run.parameters() == floats{-6, -3}, "and counts once");
  std::cout << "passed\n";
} catch (const std::exception& failure) {
  std::cerr << "failed: " << failure.what() << '\n';
  return 1;
}
