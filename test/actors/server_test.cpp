#include <starling/test/support/server_scene.hpp>

namespace starling::test::server_tests {
namespace {

using namespace std::chrono_literals;

using scene = server_scene;

} // namespace

TEST_CASE("the server hands out the first model when enough workers have joined") {
  scene s(3, {"protocol.min_workers=2"});
  s.from(0, heartbeat{});
  CHECK(s.said().empty());
  s.from(2, heartbeat{});
  CHECK(s.said() == "w0 model 1 v0, w2 model 1 v0");
  CHECK(s.seen->take_events() == "joined worker-0, joined worker-2, started server-0");
  s.push_from(0, 1, 0);
  s.said();
  s.from(1, heartbeat{});
  CHECK(s.said() == "w1 model 1 v1");
}

TEST_CASE("an asynchronous push is applied, and answered with the new model") {
  scene s(2, {});
  s.start().push_from(1, 1, 0);
  CHECK(values_of(std::get<model>(s.seen->sent.at(0)).values.parameters) == floats{9, 18});
  CHECK(s.said() == "w1 model 2 v1, w1 accepted 1");
  CHECK(s.seen->updates.at(0).examples == 5);
}

TEST_CASE("a snapshot that was sent never changes") {
  scene s(1, {});
  s.start().push_from(0, 1, 0);
  const auto sent = s.seen->take<model>().at(0);
  for (int seq = 2; seq < 6; ++seq)
    s.push_from(0, seq, seq - 1);
  CHECK(values_of(sent.values.parameters) == floats{9, 18});
}

TEST_CASE("each rejection is answered, counted by sender, and changes nothing") {
  scene s(2, {"staleness={rule='bounded', limit=0}"});
  s.start().push_from(0, 1, 0);
  s.said();
  auto reason = outcome::stale;
  SECTION("too stale") {
    s.push_from(1, 1, 0);
    CHECK(s.said() == "w1 model 2 v1, w1 stale 1");
  }
  SECTION("from another epoch") {
    s.local(push{.head = {.from = member::worker(1), .incarnation = 1, .epoch = 1, .number = 1},
                 .seq = 1,
                 .version = 1,
                 .gradient = tensor_of({1, 2})});
    CHECK(s.said().empty());
  }
  SECTION("a version yet to come") {
    reason = outcome::future;
    s.push_from(1, 1, 2);
    CHECK(s.said() == "w1 model 2 v1, w1 future 1");
  }
  SECTION("a number that was never handed out") {
    reason = outcome::future;
    s.push_from(1, std::numeric_limits<int64_t>::max(), 1);
    require_mention(s.said(), "w1 future");
  }
  SECTION("not finite") {
    reason = outcome::non_finite;
    s.push_from(1, 1, 1, {1, GENERATE(NAN, INFINITY)});
    CHECK(s.said() == "w1 model 2 v1, w1 non_finite 1");
    CHECK(s.seen->take_events() == "non_finite worker-1");
  }
  SECTION("an infinite loss") {
    reason = outcome::non_finite;
    s.from(1, push{{}, 1, 1, tensor_of({1, 2}), {}, 5, INFINITY});
    CHECK(s.said() == "w1 model 2 v1, w1 non_finite 1");
  }
  SECTION("the wrong length") {
    reason = outcome::malformed;
    s.push_from(1, 1, 1, {1, 2, 3});
    CHECK(s.said() == "w1 malformed 1");
  }
  SECTION("a negative version") {
    reason = outcome::malformed;
    s.push_from(1, 1, std::numeric_limits<int64_t>::min());
    CHECK(s.said() == "w1 malformed 1");
  }
  const auto result = s.interrupt();
  CHECK(values_of(result.final_model.parameters) == floats{9, 18});
  CHECK(result.records.at(0).rejected.empty());
  CHECK((result.records.at(1).rejected == std::map<outcome, int64_t>{{reason, 1}}));
}

TEST_CASE("a repeated push gets its first verdict again, and is applied once") {
  scene s(1, {});
  s.start().push_from(0, 1, 0);
  s.said();
  s.push_from(0, 1, 0);
  CHECK(s.said() == "w0 accepted 1");
  const auto result = s.interrupt();
  CHECK(result.steps == 1);
  CHECK(result.records.at(0).rejected.at(outcome::duplicate) == 1);
}

TEST_CASE("a message from outside the run is ignored") {
  scene s(1, {});
  s.start();
  for (const auto stranger : {member::worker(1), member::worker(-1), member::server(0)})
    s.local(push{{.from = stranger, .incarnation = 1, .number = 1}, 1, 0, tensor_of({1, 2})});
  CHECK(s.said().empty());
  CHECK(s.interrupt().steps == 0);
}

TEST_CASE("a push for an earlier incarnation of the server is not used") {
  scene s(1, {});
  s.start().local(
      push{.head = {.from = member::worker(0), .incarnation = 1, .receiver = 98, .number = 1},
           .seq = 1,
           .gradient = tensor_of({1, 2})});
  CHECK(s.said().empty());
  CHECK(s.interrupt().steps == 0);
}

TEST_CASE("a push that the link repeats is applied once, and counted") {
  scene s(1, {});
  const push twice{.head = {.from = member::worker(0), .incarnation = 1, .number = 1},
                   .seq = 1,
                   .gradient = tensor_of({1, 2})};
  s.start().local(twice);
  s.local(twice);
  CHECK(s.said() == "w0 model 2 v1, w0 accepted 1");
  CHECK(s.interrupt().records.at(0).rejected.at(outcome::duplicate) == 1);
}

TEST_CASE("a worker that lacks its model gets it again") {
  scene s(1, {});
  s.start().from(0, pull{.lacks_model = true});
  CHECK(s.said() == "w0 model 1 v0");
}

TEST_CASE("a worker whose push makes no progress is dropped, whatever its heartbeats say") {
  scene s(2, {"protocol.kind=sync"});
  s.start().push_from(0, 1, 0);
  const bool is_crossing = GENERATE(false, true);
  for (int second = 0; second < 32; ++second) {
    s.from(1, transfer_status{.serial = 1000 + second, .awaited = 1000});
    if (is_crossing)
      s.from(1, progress{});
    s.pass(1s, {0, 1});
  }
  CHECK(s.seen->updates.size() == (is_crossing ? 0 : 1));
  if (is_crossing)
    return;
  require_mention(s.seen->events.at(0).text, "has made no progress for 30s");
  CHECK(s.seen->take_events() == "lost worker-1");
  s.from(1, progress{});
  CHECK(s.seen->take_events() == "joined worker-1");
}

TEST_CASE("a round closes at its quorum, and a late gradient is stale") {
  scene s(3, {"protocol.kind=sync", "aggregation.quorum=2"});
  s.start().push_from(2, 1, 0, {2, 2});
  CHECK(s.said() == "w2 accepted 1");
  s.push_from(0, 1, 0, {4, 6});
  CHECK(s.said() == "w0 model 2 v1, w1 model 2 v1, w2 model 2 v1, w0 accepted 1");
  s.push_from(1, 1, 0);
  CHECK(s.said() == "w1 stale 1");
  CHECK(values_of(s.seen->snapshot.parameters) == floats{7, 16});
}

TEST_CASE("a round of only non-finite gradients is done again with the next batch") {
  scene s(1, {"protocol.kind=sync"});
  s.start().push_from(0, 1, 0, {NAN, 0});
  CHECK(s.said() == "w0 model 2 v0, w0 non_finite 1");
  for (int seq = 2; seq <= pipeline::lost_rounds_max; ++seq)
    s.push_from(0, seq, 0, {NAN, 0});
  require_mention(s.said(), "w0 stop failed");
  s.from(0, leave{});
  require_mention(s.result().end.reason, "diverged");
}

TEST_CASE("the last step stops the workers, until each has acknowledged") {
  scene s(2, {"run.steps=1"});
  s.start().push_from(0, 1, 0);
  CHECK(s.said() == "w0 accepted 1, w0 stop finished, w1 stop finished");
  s.push_from(1, 1, 0);
  s.from(0, leave{});
  s.pass(1s, {});
  CHECK(s.said() == "w1 stop finished");
  CHECK(!s.seen->result);
  const bool answers = GENERATE(true, false);
  if (answers)
    s.from(1, leave{});
  s.pass(11s, {});
  const auto result = s.result();
  CHECK(result.end.status == run_status::finished);
  CHECK(result.steps == 1);
  CHECK(result.states ==
        std::map<int, presence>{{0, presence::finished},
                                {1, answers ? presence::finished : presence::lost}});
}

TEST_CASE("a worker that is silent for the timeout is dropped, and its round closes") {
  scene s(2, {"protocol.kind=sync"});
  s.start().push_from(0, 1, 0);
  s.pass(10s, {0});
  CHECK(s.seen->events.empty());
  s.said();
  s.pass(1s, {0});
  CHECK(s.seen->take_events() == "lost worker-1");
  CHECK(s.said() == "w0 model 2 v1");
}

TEST_CASE("a worker that is only busy stays") {
  scene s(1, {});
  s.start().pass(1000s, {0});
  CHECK(s.seen->events.empty());
  CHECK(s.seen->take<heartbeat>().size() == 1000);
}

TEST_CASE("a lost worker that returns gets the current model, and its old work is not used") {
  scene s(2, {"staleness.rule=none"});
  s.start().pass(11s, {0});
  s.push_from(0, 1, 0);
  s.said();
  s.push_from(1, 1, 0);
  CHECK(s.said() == "w1 model 2 v1, w1 stale 1");
  CHECK(s.seen->updates.size() == 1);
  CHECK((s.interrupt().records.at(1).rejected == std::map<outcome, int64_t>{{outcome::stale, 1}}));
}

TEST_CASE("a restarted worker goes on at its next batch") {
  scene s(1, {});
  s.start().push_from(0, 1, 0);
  s.said();
  ++s.incarnations[0];
  s.from(0, heartbeat{});
  CHECK(s.said() == "w0 model 2 v1");
}

TEST_CASE("below min_workers the run pauses, and resumes or fails") {
  scene s(2, {"protocol.min_workers=2", "network.join_timeout=30s"});
  s.start().pass(11s, {0});
  CHECK(s.seen->take_events() == "lost worker-1, paused server-0");
  s.push_from(0, 1, 0);
  CHECK(s.seen->updates.empty());
  SECTION("the worker returns") {
    s.from(1, heartbeat{});
    CHECK(s.seen->take_events() == "joined worker-1, resumed server-0");
    CHECK(s.said() == "w0 model 2 v1, w0 accepted 1, w1 model 2 v1");
  }
  SECTION("it does not") {
    s.pass(31s, {0});
    s.from(0, leave{});
    require_mention(s.result().end.reason, "waited 30s for worker-1");
  }
}

TEST_CASE("a worker that leaves lowers the quorum and min_workers") {
  scene s(2, {"protocol.kind=sync", "protocol.min_workers=2"});
  s.start().push_from(0, 1, 0);
  s.from(1, leave{.reason = "interrupted"});
  s.from(1, heartbeat{}); // Delayed on its way.
  CHECK(s.seen->take_events() == "left worker-1");
  CHECK(s.seen->updates.size() == 1);
  CHECK(s.interrupt().states.at(1) == presence::left);
}

TEST_CASE("a worker that fails is lost, and does not lower min_workers") {
  scene s(2, {"protocol.min_workers=2"});
  s.start().from(1, leave{.status = run_status::failed});
  s.from(1, leave{.status = run_status::failed});
  CHECK(s.seen->take_events() == "lost worker-1, paused server-0");
}

TEST_CASE("a worker gets its momentum back with each model, until it has shown that it has it") {
  scene s(1, {"worker.momentum=0.9"});
  s.start().push_from(0, 1, 0, {3, 4});
  CHECK(s.seen->take<model>().at(0).worker_momentum.empty());
  ++s.incarnations[0];
  s.from(0, heartbeat{});
  CHECK(values_of(s.seen->take<model>().at(0).worker_momentum) == floats{3, 4});
  s.push_from(0, 2, 1);
  CHECK(s.seen->take<model>().at(0).worker_momentum.empty());
}

TEST_CASE("a server that is taken away saves without stopping its workers, and can be resumed") {
  scene before(1, {});
  before.start().push_from(0, 1, 0);
  before.said();
  before.local(halt{.end = {.status = run_status::interrupted}, .spares_workers = true});
  CHECK(before.said().empty());
  scene after(1, {}, before.seen->checkpoint);
  after.from(0, heartbeat{});
  CHECK(after.said() == "w0 model 2 v1");
  CHECK(after.interrupt().bytes_down > before.result().bytes_down);
}

TEST_CASE("a resumed run waits only a timeout for workers that it can do without") {
  scene before(2, {"run.steps=2"});
  before.start().push_from(0, 1, 0);
  before.interrupt();
  scene after(2, {"run.steps=2"}, before.seen->checkpoint);
  after.pass(9s, {0});
  CHECK(after.said().empty());
  after.pass(1s, {0});
  CHECK(after.said() == "w0 model 2 v1");
  after.push_from(0, 2, 1);
  after.from(0, leave{});
  scene complete(2, {"run.steps=2"}, after.seen->checkpoint);
  complete.pass(10s, {});
  CHECK(complete.result().end.status == run_status::finished);
}

TEST_CASE("a late message from before a worker's restart is ignored") {
  scene s(1, {});
  s.start();
  for (const uint64_t incarnation : {2, 1, 2}) {
    s.incarnations[0] = incarnation;
    s.from(0, heartbeat{});
  }
  CHECK(s.seen->take_events() == "joined worker-0");
}

TEST_CASE("a worker that never joins fails the run, by name") {
  scene s(3, {"network.join_timeout=20s"});
  s.pass(21s, {1});
  s.from(1, leave{});
  require_mention(s.result().end.reason, "worker-0 and worker-2");
  CHECK(s.result().states.at(0) == presence::absent);
}

TEST_CASE("nobody waits for a worker that is known to be gone") {
  scene s(2, {});
  s.start().local(worker_gone{0, "it was killed"});
  CHECK(s.seen->take_events() == "lost worker-0");
  CHECK(!s.seen->result);
  s.local(worker_gone{1, "so was this one"});
  require_mention(s.result().end.reason, "so was this one");
}

} // namespace starling::test::server_tests
