#include <starling/actors/worker/worker.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::worker_tests {
namespace {

using namespace std::chrono_literals;

/// A real worker. The test plays its server and its trainer.
struct scene {
  scene() {
    worker = system.start(
        spawn_worker(system.get(), {.out = outlet(member::worker(3), 1, seen),
                                    .host = seen,
                                    .computer = seen,
                                    .sizes = {.parameters = 2},
                                    .timing = liveness_timing::of({.join_timeout = 30s})}));
    system.settle();
  }

  template <class Message>
  void from_server(Message message) {
    message.head = {member::server(0), member::worker(3), server_incarnation};
    local(std::move(message));
  }

  template <class Message>
  void local(Message message) {
    caf::anon_send(worker, std::move(message));
    system.settle();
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
    const auto& end = seen->worker_endings.at(3);
    CHECK(end.status == run_status::failed);
    return end.reason;
  }

  test_system system;
  std::shared_ptr<recorder> seen = std::make_shared<recorder>();
  uint64_t server_incarnation = 7;
  worker_actor worker;
};

using batch_list = std::vector<int64_t>;

} // namespace

TEST_CASE("a worker pulls until its server answers, and gives up at join_timeout") {
  scene s;
  CHECK(s.seen->take<pull>().size() == 1);
  s.system.pass(29s);
  CHECK(s.seen->take<pull>().size() == 29);
  CHECK(s.seen->worker_endings.empty());
  s.system.pass(1s);
  require_mention(s.failure(), "waited 30s for server-0");
}

TEST_CASE("a model goes to the trainer, and the gradient back with the model's numbers") {
  scene s;
  s.offer(5);
  CHECK(s.batches() == batch_list{4});
  CHECK(values_of(s.seen->assignments[0].values.parameters) == floats{1, 2});
  s.finish_computing();
  const auto sent = s.seen->take<push>().at(0);
  CHECK(std::tuple(sent.server_incarnation, sent.seq, sent.version, sent.examples,
                   sent.loss.value) == std::tuple(7, 5, 50, 64, 0.5));
  CHECK(values_of(sent.gradient) == floats{3, 4});
  CHECK(sent.head.bytes_sent == encoded_size(pull{}) + encoded_size(sent));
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

TEST_CASE("a worker that waits asks, and resends its gradient only if that is missing") {
  scene s;
  s.push_first();
  s.system.pass(5s);
  CHECK(s.seen->take<push>().empty());
  CHECK(s.seen->take<pull>().at(0).seq == 1);
  s.from_server(verdict{.seq = 1, .result = outcome::missing});
  CHECK(s.seen->take<push>().at(0).seq == 1);
  CHECK(s.batches() == batch_list{0});
}

TEST_CASE("a worker asks for a model that was lost") {
  scene s;
  s.push_first();
  s.from_server(verdict{.seq = 1, .model_seq = 2});
  CHECK(s.seen->take<pull>().at(0).lacks_model);
}

TEST_CASE("a worker sends heartbeats while its trainer is busy") {
  scene s;
  s.offer(1);
  s.seen->sent.clear();
  s.system.pass(9s);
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
  s.from_server(model{.seq = 5, .values = {tensor_of({1, 2})}, .continues = true});
  CHECK(s.batches().empty());
  s.offer(5);
  CHECK(s.batches() == batch_list{4});
}

TEST_CASE("a silent server is reported, awaited, and then given up") {
  scene s;
  s.from_server(heartbeat{});
  s.system.pass(11s);
  CHECK(s.seen->take_events() == "found server-0, lost server-0");
  s.from_server(heartbeat{});
  CHECK(s.seen->take_events() == "found server-0");
  s.system.pass(40s);
  CHECK(s.seen->worker_endings.empty());
  s.system.pass(1s);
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
  CHECK(s.seen->worker_endings.at(3).status == run_status::interrupted);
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
  CHECK(s.seen->worker_endings.empty());
}

} // namespace starling::test::worker_tests
