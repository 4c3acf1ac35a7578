#include <starling/actors/protocol/serialization.hpp>
#include <starling/actors/worker/worker.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/driven.hpp>

namespace starling::test::worker_tests {
namespace {

using namespace std::chrono_literals;

/// A real worker. The test plays its server and its trainer.
struct scene : driven {
  scene() {
    const identity own{member::worker(3), 1, liveness_timing::of({.join_timeout = 30s})};
    start(own, make_worker({.own = own, .host = seen, .sizes = {.parameters = 2}}));
  }

  void from_server(packet message) {
    hear(member::server(0), server_incarnation, std::move(message));
  }

  void offer(int64_t seq) {
    from_server(model{.seq = seq, .version = 10 * seq, .values = {tensor_of({1, 2})}});
  }
  void finish_computing() {
    local(contribution{tensor_of({3, 4}), {}, 64, 0.5, seen->assignments.at(0).id});
  }

  void push_first() {
    offer(1);
    finish_computing();
    seen->sent.clear();
  }

  std::vector<int64_t> batches() const {
    std::vector<int64_t> all;
    all.reserve(seen->assignments.size());
    for (const auto& work : seen->assignments)
      all.push_back(work.batch);
    return all;
  }

  std::string failure() const {
    const auto& end = seen->result.value().end;
    CHECK(end.status == run_status::failed);
    return end.reason;
  }

  uint64_t server_incarnation = 7;
};

using batch_list = std::vector<int64_t>;

} // namespace

TEST_CASE("a worker calls until its server answers, and gives up at join_timeout") {
  scene s;
  CHECK(s.seen->take<heartbeat>().size() == 1);
  s.pass(29s);
  CHECK(s.seen->take<heartbeat>().size() == 29);
  CHECK(!s.seen->result);
  s.pass(1s);
  require_mention(s.failure(), "waited 30s for server-0");
}

TEST_CASE("a model goes to the trainer, and the gradient back with the model's numbers") {
  scene s;
  s.offer(5);
  CHECK(s.batches() == batch_list{4});
  CHECK(values_of(s.seen->assignments[0].values.parameters) == floats{1, 2});
  s.pass(1s);
  const auto bytes_before = s.seen->take<heartbeat>().back().head.bytes_sent;
  s.finish_computing();
  const auto sent = s.seen->take<push>().at(0);
  CHECK(std::tuple(sent.head.receiver, sent.seq, sent.version, sent.examples, sent.loss) ==
        std::tuple(7, 5, 50, 64, 0.5));
  CHECK(values_of(sent.gradient) == floats{3, 4});
  CHECK(sent.head.bytes_sent == bytes_before + encoded_size(sent));
}

TEST_CASE("a worker has one push in flight, and then takes only the newest model") {
  scene s;
  s.push_first();
  for (const int seq : {1, 2, 4, 3})
    s.offer(seq);
  s.from_server(verdict{.seq = 0});
  CHECK(s.batches() == batch_list{0});
  s.from_server(verdict{
      .seq = 1, .result = GENERATE(outcome::accepted, outcome::stale, outcome::non_finite)});
  CHECK(s.batches() == batch_list{0, 3});
}

TEST_CASE("a worker never sends a gradient again only because it waits") {
  scene s;
  s.push_first();
  s.pass(5s);
  CHECK(s.seen->take<push>().empty());
  CHECK(s.batches() == batch_list{0});
}

TEST_CASE("a worker asks for the whole model if a change does not fit the one that it keeps") {
  scene s;
  s.from_server(model{.seq = 1, .serial = 5, .base = 4});
  CHECK(s.seen->take<pull>().at(0).lacks_model);
}

TEST_CASE("a worker sends heartbeats while its trainer is busy") {
  scene s;
  s.offer(1);
  s.seen->sent.clear();
  s.pass(9s);
  CHECK(s.seen->take<heartbeat>().size() == 9);
  CHECK(s.seen->sent.empty());
}

TEST_CASE("when its server restarts, a worker drops its work and accepts lower numbers") {
  scene s;
  s.offer(9);
  ++s.server_incarnation;
  s.offer(2);
  --s.server_incarnation;
  s.offer(10); // Delayed, from before the restart.
  s.finish_computing();
  CHECK(s.seen->take<push>().empty());
  CHECK(s.batches() == batch_list{8, 1});
}

TEST_CASE("a worker that has restarted takes no model that was meant for its former self") {
  scene s;
  s.local(model{.head = {.from = member::server(0), .incarnation = 7, .receiver = 2, .number = 1},
                .seq = 5,
                .values = {tensor_of({1, 2})}});
  CHECK(s.batches().empty());
  s.offer(5);
  CHECK(s.batches() == batch_list{4});
}

TEST_CASE("a silent server is reported, awaited, and then given up") {
  scene s;
  s.from_server(heartbeat{});
  s.pass(11s);
  CHECK(s.seen->take_events() == "found server-0, lost server-0");
  s.from_server(heartbeat{});
  CHECK(s.seen->take_events() == "found server-0");
  s.pass(40s);
  CHECK(!s.seen->result);
  s.pass(1s);
  require_mention(s.failure(), "waited 30s for server-0");
}

TEST_CASE("a worker acknowledges every stop, and works no more") {
  scene s;
  s.from_server(stop{.status = run_status::failed, .reason = "it\x1b diverged"});
  s.from_server(stop{});
  CHECK(s.failure() == "it? diverged");
  CHECK(s.seen->take<leave>().size() == 2);
  s.offer(1);
  CHECK(s.batches().empty());
}

TEST_CASE("a halted worker tells its server why") {
  scene s;
  s.local(halt{{.status = run_status::interrupted}});
  CHECK(s.seen->take<leave>().at(0).reason == "interrupted");
  CHECK(s.seen->result.value().end.status == run_status::interrupted);
}

TEST_CASE("a worker that does not fit its server fails rather than spins") {
  scene s;
  SECTION("the model has another shape") {
    s.from_server(model{.seq = 1, .values = {tensor_of({1})}});
    require_mention(s.failure(), "another shape");
  }
  SECTION("its gradient is refused for good") {
    s.push_first();
    s.from_server(verdict{.seq = 1, .result = GENERATE(outcome::malformed, outcome::future)});
    require_mention(s.failure(), "refused a gradient");
  }
}

TEST_CASE("a worker obeys only its server") {
  scene s;
  s.local(stop{.head = {member::worker(0), member::worker(3), 1}});
  CHECK(!s.seen->result);
}

} // namespace starling::test::worker_tests
