// Sampling and local steps.

#include <starling/actors/worker/contributor.hpp>
#include <starling/test/support/server_scene.hpp>

namespace starling::test::federated_tests {
namespace {

using namespace std::chrono_literals;

std::map<int, int64_t> asked_by(sampler& sample, int64_t round, int workers,
                                const std::set<int>& absent = {}) {
  sample.fill(round, [&](int worker) { return !absent.contains(worker); });
  std::map<int, int64_t> turns;
  for (int worker = 0; worker < workers; ++worker)
    if (const auto turn = sample.turn_of(worker, round))
      turns[worker] = *turn;
  return turns;
}

std::vector<int> receivers_of(const std::vector<model>& models) {
  std::vector<int> ranks(models.size());
  std::ranges::transform(models, ranks.begin(),
                         [](const model& sent) { return sent.head.to.rank; });
  return ranks;
}

/// A worker's side of a job. The test plays its trainer.
struct bench {
  explicit bench(const std::vector<std::string>& assignments)
      : given(1, assignments),
        setup{.own = {.incarnation = 1},
              .host = seen,
              .sizes = {.parameters = 2},
              .filter = given.cluster.worker,
              .compressed = given.training.compressed,
              .steps = 2} {}

  void begin(int64_t seq, int64_t version, int64_t kept_seq) {
    work.begin({.known = {seq, kept_seq}, .version = version, .values = {tensor_of({10, 20})}}, 0);
  }

  std::optional<push> compute(const floats& gradient, float statistic = 0) {
    return work.take(
        {tensor_of(gradient), buffers_of(statistic, 1), 8, statistic, seen->assignments.back().id},
        0);
  }

  floats sent(const floats& gradient) {
    const compression codecs(setup.compressed, 2);
    return values_of(codecs.upload->decode(compute(gradient).value().gradient, {}).to_dense({}));
  }

  settings given;
  std::shared_ptr<recorder> seen = std::make_shared<recorder>();
  worker_setup setup;
  contributor work{setup, *seen};
};

} // namespace

TEST_CASE("an epoch uses every turn once, and stand-ins fill its short rounds") {
  const sampler::settings given{
      .size = 3, .seed = GENERATE(1U, 2U, 3U), .turns = {1, 2, 9, 2, 1, 3}};
  sampler sample(given);
  std::vector<int64_t> last(6);
  for (int64_t round = 1; last != given.turns; ++round) {
    const auto asked = asked_by(sample, round, 6);
    REQUIRE(asked.size() == 3);
    for (const auto& [worker, turn] : asked)
      REQUIRE((turn == 0 || (turn == ++last[worker] && turn <= given.turns[worker])));
  }
}

TEST_CASE("a round's sample is even, and the same however the round was reached") {
  const sampler::settings given{.size = 2, .seed = 1, .turns = std::vector<int64_t>(10, 10'000)};
  sampler sample(given);
  std::vector<double> counts(10);
  for (int64_t round = 1; round <= 5000; ++round)
    for (const auto& [worker, turn] : asked_by(sample, round, 10, {static_cast<int>(round % 10)}))
      counts[worker] += turn > 0 ? 1 : 0;
  require_near(counts, std::vector<double>(10, 1000), 100);
  sampler fresh(given);
  CHECK(asked_by(sample, 70, 10) == asked_by(fresh, 70, 10));
}

TEST_CASE("of two servers that miss different workers, one asks all whom the other does") {
  const sampler::settings given{.size = 6, .seed = 1, .turns = std::vector<int64_t>(12, 100)};
  sampler first(given);
  sampler second(given);
  for (int64_t round = 1; round <= 50; ++round) {
    const auto ours = asked_by(first, round, 12, {1, 2, 3});
    const auto theirs = asked_by(second, round, 12, {3, 4});
    REQUIRE((std::ranges::includes(ours, theirs) || std::ranges::includes(theirs, ours)));
  }
}

TEST_CASE("a server asks only its sample, and replaces one who is lost") {
  server_scene s(5, {"protocol.kind=sync", "aggregation.sample=2"});
  for (int rank = 0; rank < 5; ++rank)
    s.from(rank, heartbeat{});
  const auto asked = receivers_of(s.seen->take<model>());
  REQUIRE(asked.size() == 2);
  std::vector<int> alive{0, 1, 2, 3, 4};
  std::erase(alive, asked[1]);
  s.push_from(asked[0], 1, 0);
  s.pass(12s, alive);
  const auto stand_ins = receivers_of(s.seen->take<model>());
  REQUIRE(stand_ins.size() == 1);
  for (const int outsider : alive)
    if (outsider != asked[0] && outsider != stand_ins[0])
      s.push_from(outsider, 1, 0, {100, 100});
  CHECK(s.seen->updates.empty());
  s.push_from(stand_ins[0], 1, 0, {3, 4});
  CHECK(values_of(s.seen->snapshot.parameters) == floats{8, 17});
}

TEST_CASE("local steps go through their batches on one schedule, and send their change") {
  bench b({"worker.local_steps=2", "worker.optimizer={lr=1, schedule='linear'}"});
  b.begin(2, 1, 0);
  CHECK(!b.compute({2, 4}, 10));
  CHECK(b.seen->assignments.back().batch == 3);
  CHECK(values_of(b.seen->assignments.back().values.parameters) == floats{9, 18});
  const auto message = b.compute({4, 0}, 29).value();
  CHECK(values_of(message.gradient) == floats{2, 2});
  CHECK(std::pair(message.examples, message.loss) == std::pair<int64_t, double>(16, 19.5));
  // As if the server had seen both batches: 0.9·0.1·10 + 0.1·29.
  const auto running = updated(buffers_of(0, 0), message.buffers, buffer_momentum(2));
  require_near(values_of(running.reals), floats{3.8F});
  CHECK(*running.integers.data<int64_t>() == 2);
}

TEST_CASE("the local optimizer keeps its state across rounds, but nothing of one with a NaN") {
  bench b({"worker.local_steps=2", "worker.optimizer={lr=1, momentum=0.5}"});
  b.begin(1, 0, 0);
  b.compute({4, 0});
  CHECK(b.sent({0, 0}) == floats{6, 0});
  b.begin(2, 1, 1);
  CHECK(!kernels::all_finite(b.compute({NAN, 8}).value().gradient));
  b.begin(3, 1, 1);
  b.compute({0, 0});
  CHECK(b.sent({0, 0}) == floats{1.5, 0});
}

TEST_CASE("a client's whole change is clipped") {
  bench b({"worker={local_steps=2, clip=5, optimizer.lr=1}"});
  b.begin(1, 0, 0);
  b.compute({6, 0});
  require_near(b.sent({0, 8}), floats{3, 4});
}

TEST_CASE("nothing of a gradient with an infinite loss stays in the residual") {
  bench b({"compression={kind='local_topk', k=1}"});
  b.begin(1, 0, 0);
  CHECK(b.compute({5, 2}, INFINITY).value().gradient.empty());
  b.begin(2, 0, 0);
  CHECK(b.sent({1, 0}) == floats{1, 0});
}

TEST_CASE("a worker none of whose pushes has been used still resumes its residual") {
  bench before({"compression={kind='local_topk', k=1}"});
  before.setup.recall = [](int64_t) { return std::nullopt; };
  before.begin(1, 0, 0);
  before.compute({5, 2});
  before.work.checkpoint();
  bench after({"compression={kind='local_topk', k=1}"});
  after.setup.recall = [&](int64_t) { return before.seen->checkpoint; };
  after.begin(9, 8, 0);
  CHECK(after.sent({1, 0}) == floats{6, 0});
}

TEST_CASE("a residual that is older than max_error_age is dropped") {
  const int64_t rounds_missed = GENERATE(3, 4);
  bench b({"compression={kind='local_topk', k=1, max_error_age=3}"});
  b.begin(1, 0, 0);
  b.compute({5, 2});
  b.begin(2, 1 + rounds_missed, 1);
  CHECK(b.sent({1, 0}) == (rounds_missed == 3 ? floats{0, 2} : floats{1, 0}));
}

} // namespace starling::test::federated_tests
