// Actors under the installed fixture, message by message.

#include <starling/test/support/catch.hpp>
#include <starling/testing.hpp>

namespace starling::test::stepping_tests {
namespace {

using namespace std::chrono_literals;
using floats = std::vector<float>;
using testing::cluster;

constexpr auto two_workers = R"(
  run.steps = 4
  optimizer.lr = 1
  protocol.kind = "sync"
  simulation = {step_time = "1s", jitter = 0}
  node = [{name = "hub", servers = 1}, {name = "trainer", count = 2, workers = 1}]
)";

constexpr auto two_peers = R"(
  run.steps = 40
  optimizer.lr = 1
  gossip.algorithm = "dpsgd"
  simulation = {step_time = "1s", jitter = 0}
  node = [{name = "site", count = 2, peers = 1}]
)";

/// 1 for the first, 3 for the second.
floats by_rank(const testing::gradient_request& work) {
  return {static_cast<float>(1 + 2 * work.rank)};
}

bool has_event(const cluster& run, std::string_view kind, std::string_view actor) {
  return std::ranges::any_of(
      run.events(), [&](const auto& news) { return news.kind == kind && news.actor == actor; });
}

} // namespace

TEST_CASE("a round closes at its last push, and a repeated one counts once") {
  cluster run(two_workers, {10}, by_rank);
  const auto first = run.next("push").value();
  CHECK(first.to == "server-0");
  CHECK(first.values == floats{first.from == "worker-0" ? 1.0F : 3.0F});
  run.repeat();
  run.deliver();
  CHECK(run.steps() == 0);
  CHECK(run.next("push").value().from != first.from);
  run.deliver();
  CHECK(run.steps() == 1);
  CHECK(run.next("model").value().values == floats{8});
}

TEST_CASE("a push that is held back holds the round back as long") {
  cluster run(two_workers, {10}, by_rank);
  run.next("push");
  const auto sent_at = run.now();
  run.delay(100ms);
  run.pass(99ms);
  CHECK(run.steps() == 0);
  run.pass(2ms);
  CHECK(run.steps() == 1);
  CHECK(run.now() == sent_at + 101ms);
}

TEST_CASE("a worker none of whose messages arrive is lost, and the other finishes alone") {
  cluster run(two_workers, {10}, by_rank);
  while (const auto next = run.next()) {
    if (run.steps() > 0 && next->from == "worker-1")
      run.drop();
    else
      run.deliver();
  }
  CHECK(run.finish().status == "finished");
  CHECK(has_event(run, "lost", "worker-1"));
  CHECK(run.parameters() == floats{10 - 2 - 1 - 1 - 1});
}

TEST_CASE("a server takes a new learning rate, keeps it through a crash, and refuses nonsense") {
  cluster run(two_workers, {10}, by_rank,
              {"run.checkpoint_every=1",
               "fault=[{kind='crash', targets=['server-0'], at_step=3, duration='1s'}]"});
  run.pass(1500ms);
  REQUIRE(run.parameters() == floats{8});
  run.tell("server-0", set_learning_rate{0.25});
  run.tell("server-0", set_learning_rate{-1});
  CHECK(run.finish().status == "finished");
  CHECK(has_event(run, "refused", "server-0"));
  CHECK(has_event(run, "recovered", "server-0"));
  CHECK(run.parameters() == floats{6.5});
}

TEST_CASE("peers part while gossip is off, and meet again") {
  cluster run(two_peers, {0}, by_rank);
  const auto gap = [&] { return run.parameters("peer-0")[0] - run.parameters("peer-1")[0]; };
  const auto switch_gossip = [&](bool is_on) {
    run.tell("peer-0", set_gossip{is_on});
    run.tell("peer-1", set_gossip{is_on});
  };
  switch_gossip(false);
  run.pass(5500ms); // What was under way has arrived by then.
  const float before = gap();
  run.pass(10s);
  CHECK(gap() == before + 20);
  switch_gossip(true);
  run.pass(10s);
  CHECK(gap() <= 2);
}

TEST_CASE("the fixture names what it cannot do") {
  require_mention(
      message_of<setup_error>([] { cluster(two_workers, {0}, by_rank, {"run.stepz=1"}); }),
      "did you mean `steps`");
  cluster run(two_workers, {0}, by_rank);
  require_mention(message_of<setup_error>([&] { run.summary(); }), "finish()");
  require_mention(message_of<setup_error>([&] { run.parameters("peer-0"); }), "server-0");
  require_mention(message_of<run_error>([&] { run.finish(1500ms); }), "at step 1");
  cluster too_long(two_workers, {0, 0}, by_rank);
  require_mention(message_of<setup_error>([&] { too_long.finish(); }),
                  "returned 1 values; return 2");
}

} // namespace starling::test::stepping_tests
