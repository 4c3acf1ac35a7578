#include <starling/actors/algorithms/codecs/gradient_filter.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::pipeline_tests {
namespace {

using strings = std::vector<std::string>;

/// A pipeline with all its workers live.
struct trained {
  trained(int workers, const strings& assignments, weights start = {tensor_of({1, 2, 3})})
      : server(settings(workers, assignments).training, std::move(start)), live(workers) {}

  outcome feed(int rank, int64_t staleness, const floats& gradient, buffer_set buffers = {}) {
    return feed({.head = {.from = member::worker(rank)},
                 .seq = server.records().at(rank).last_seq + 1,
                 .version = std::max<int64_t>(0, server.version() - staleness),
                 .gradient = tensor_of(gradient),
                 .buffers = std::move(buffers)});
  }

  outcome feed(push message) {
    const auto result = server.judge(message, live);
    server.advance(live);
    last = std::move(message);
    return result;
  }

  floats theta() const { return values_of(server.model().parameters); }

  pipeline server;
  int live;
  push last;
};

floats random_gradient(random_stream& draws) {
  floats values(3);
  std::ranges::generate(values, [&] { return static_cast<float>(draws.uniform(-1, 1)); });
  return values;
}

} // namespace

TEST_CASE("under async, a gradient goes as far through the momentum as under sync") {
  const int workers = GENERATE(2, 4, 16);
  const std::string more = GENERATE("nesterov=false", "nesterov=true", "dampening=0.5");
  CAPTURE(workers, more);
  trained run(workers, {"optimizer={lr=0.1, momentum=0.9, " + more + "}"}, {tensor_of({0})});
  for (int step = 0; step < 200 * workers; ++step)
    run.feed(step % workers, workers - 1, {step == workers ? 1.0F : 0.0F});
  // One of a round's gradients, by lr·(1 − dampening)/(1 − momentum).
  const float expected = (more == "dampening=0.5" ? -0.5F : -1.0F) / static_cast<float>(workers);
  require_near(run.theta(), floats{expected}, 0, 1e-4);
}

TEST_CASE("a momentum that has moved to the workers gives the steps of the server's") {
  const auto steps_under = [](const std::string& place) {
    const settings given(1, {"protocol.kind=sync", "optimizer.momentum_at=" + place,
                             "optimizer.momentum=0.8", "optimizer.lr=0.1"});
    const gradient_filter filter(given.cluster.worker, {}, 3);
    pipeline server(given.training, {tensor_of({1, 2, 3})});
    carry state;
    for (int64_t seq = 1; seq <= 20; ++seq) {
      const auto [payload, after] = filter.apply(state, {server.model().parameters});
      state = after;
      server.judge({.head = {.from = member::worker(0)},
                    .seq = seq,
                    .version = seq - 1,
                    .gradient = payload},
                   1);
      REQUIRE(server.advance(1));
    }
    CHECK((given.cluster.optimizer.momentum == 0) == (place == "workers"));
    return values_of(server.model().parameters);
  };
  require_near(steps_under("workers"), steps_under("server"));
}

TEST_CASE("with no staleness, every rule is the bare optimizer") {
  const std::string rule = GENERATE("bounded", "dasgd", "asap", "sa_asgd");
  trained ruled(1, {"staleness.rule=" + rule, "optimizer.weight_decay=0.1"});
  trained bare(1, {"staleness.rule=none", "optimizer.weight_decay=0.1"});
  random_stream draws(1, rule);
  for (int step = 0; step < 50; ++step) {
    const auto gradient = random_gradient(draws);
    ruled.feed(0, 0, gradient);
    bare.feed(0, 0, gradient);
  }
  CHECK(ruled.server.version() == 50);
  require_near(ruled.theta(), bare.theta());
}

TEST_CASE("asap with no amplitude is bounded, one lower") {
  trained asap(4, {"staleness={rule='asap', limit=4, amplitude=0}"});
  trained bounded(4, {"staleness={rule='bounded', limit=3}"});
  random_stream draws(1, "asap");
  for (int step = 0; step < 200; ++step) {
    const auto gradient = random_gradient(draws);
    const int staleness = draws.below(7);
    REQUIRE(asap.feed(step % 4, staleness, gradient) ==
            bounded.feed(step % 4, staleness, gradient));
  }
  CHECK(asap.server.version() < 200);
  CHECK(asap.theta() == bounded.theta());
}

TEST_CASE("softsync makes an update from every c gradients") {
  trained run(7, {"staleness.softsync=2"});
  for (int accepted = 1; accepted < 20; ++accepted) {
    run.feed(accepted % 2, 1, {1, 1, 1});
    REQUIRE(run.server.version() == accepted / 3);
  }
}

TEST_CASE("repeated, future, malformed and non-finite pushes change nothing") {
  const strings assignments = GENERATE(strings{"staleness.rule=asap", "optimizer.momentum=0.9"},
                                       strings{"staleness.rule=dasgd"},
                                       strings{"staleness.softsync=2", "optimizer.kind=adamw"});
  trained clean(4, assignments);
  trained noisy(4, assignments);
  random_stream draws(1, "noise");
  for (int step = 0; step < 100; ++step) {
    const auto gradient = random_gradient(draws);
    const int staleness = draws.below(4);
    clean.feed(step % 4, staleness, gradient);
    noisy.feed(step % 4, staleness, gradient);
    REQUIRE(noisy.feed(noisy.last) == outcome::duplicate);
    REQUIRE(noisy.feed(draws.below(4), -1, gradient) == outcome::future);
    REQUIRE(noisy.feed(draws.below(4), 0, {1, 2}) == outcome::malformed);
    REQUIRE(noisy.feed(draws.below(4), 0, {1, NAN, 2}) == outcome::non_finite);
    REQUIRE(noisy.theta() == clean.theta());
  }
}

TEST_CASE("a round is one step on the mean, with the same bits in any order of arrival") {
  const std::vector<floats> gradients{{1e8F, 1, 3}, {1, 2, 3}, {-1e8F, 6, 3}};
  std::vector<int> order{0, 1, 2};
  std::set<floats> results;
  do {
    trained run(3, {"protocol.kind=sync", "optimizer.lr=1"});
    for (const int rank : order)
      run.feed(rank, 0, gradients[rank]);
    results.insert(run.theta());
  } while (std::ranges::next_permutation(order).found);
  REQUIRE(results.size() == 1);
  require_near(std::span(*results.begin()).subspan(1), floats{-1, 0});
}

TEST_CASE("a non-finite gradient takes its place in a round, but not in the mean") {
  trained run(2, {"protocol.kind=sync", "optimizer.lr=1"});
  CHECK(run.feed(0, 0, {INFINITY, 0, 0}) == outcome::non_finite);
  CHECK(run.feed(0, 0, {5, 5, 5}) == outcome::duplicate);
  run.feed(1, 0, {1, 1, 1});
  CHECK(run.theta() == floats{0, 1, 2});
}

TEST_CASE("clipping bounds the norm of the aggregate") {
  trained run(2, {"protocol.kind=sync", "optimizer.lr=1", "optimizer.clip=1"});
  run.feed(0, 0, {6, 0, 0});
  run.feed(1, 0, {0, 8, 0});
  require_near(run.theta(), floats{0.4F, 1.2F, 3});
}

TEST_CASE("buffers bypass the optimizer, and integers keep every digit") {
  constexpr int64_t large = (int64_t{1} << 60U) + 1;
  trained run(2, {"protocol.kind=sync", "optimizer.weight_decay=0.5"},
              {tensor_of({1}), buffers_of(0, 0)});
  CHECK(run.feed(0, 0, {1}) == outcome::malformed);
  run.feed(1, 0, {1}, buffers_of(4, 7));
  run.feed(0, 0, {1}, buffers_of(2, large));
  CHECK(values_of(run.server.model().buffers.reals) == floats{0.3F});
  CHECK(*run.server.model().buffers.integers.data<int64_t>() == large);
  CHECK(run.feed(0, 0, {1}, buffers_of(NAN, 1)) == outcome::non_finite);
}

TEST_CASE("running statistics follow the steps, however many workers share them") {
  trained run(GENERATE(1, 24), {}, {tensor_of({1}), buffers_of(0, 0)});
  for (int step = 0; step < 48; ++step)
    run.feed(step % run.live, run.live - 1, {0}, buffers_of(1, 1));
  require_near(values_of(run.server.model().buffers.reals), std::array{1 - std::pow(0.9, 48)});
  CHECK(*run.server.model().buffers.integers.data<int64_t>() == 48);
}

TEST_CASE("a count that would overflow is refused, in a push and in a checkpoint") {
  trained run(1, {"staleness.rule=asap", "optimizer.momentum=0.9"});
  REQUIRE(run.feed(0, 0, {1, 1, 1}) == outcome::accepted);
  run.last.seq = INT64_MAX;
  CHECK(run.feed(run.last) == outcome::malformed);

  const std::string name = GENERATE("step", "round", "examples", "sgd.steps", "asap.counts",
                                    "worker.0.counts", "worker.0.staleness");
  auto state = run.server.save();
  auto numbers = state.numbers(name);
  REQUIRE(!numbers.empty());
  numbers.back() = GENERATE(int64_t{-1}, INT64_MAX);
  state.put(name, numbers);
  require_mention(message_of<std::runtime_error>([&] { run.server.restore(state); }), name);
}

TEST_CASE("a checkpoint whose model or waiting gradient is not finite is refused") {
  trained run(2, {"protocol.kind=sync"}, weights{tensor_of({1, 2, 3}), buffers_of(0, 0)});
  run.feed(0, 0, {1, 1, 1}, buffers_of(1, 1));
  auto state = run.server.save();
  const std::string name = GENERATE("model.values", "model.real_buffers", "row.0.values");
  floats values(state.tensors().at(name).size(), 0);
  values.back() = GENERATE(NAN, INFINITY);
  state.share(name, tensor_of(values));
  require_mention(message_of<std::runtime_error>([&] { run.server.restore(state); }), "not finite");
}

TEST_CASE("a recipe whose settings are beyond a float is malformed") {
  const trained_tensors parts{.tensors = {{3, 0}}, .groups = 1};
  CHECK(step_settings::decode(step_settings{.groups = {{.lr = 1e38}}}.encode(), parts));
  CHECK(!step_settings::decode(step_settings{.groups = {{.lr = 1e39}}}.encode(), parts));
}

TEST_CASE("a pipeline that is saved and restored at every push gives the same trace") {
  const strings assignments = GENERATE(
      strings{"staleness.rule=asap", "optimizer={momentum=0.9, dampening=0.5}"},
      strings{"staleness.rule=dasgd"}, strings{"staleness.softsync=1", "optimizer.kind=adamw"},
      strings{"protocol.kind=sync", "aggregation.quorum=3", "optimizer.schedule=linear",
              "run.steps=200"});
  const weights start{tensor_of({1, 2, 3}), buffers_of(0, 0)};
  trained unbroken(4, assignments, start);
  saved_state state = unbroken.server.save();
  random_stream draws(1, "restore");
  for (int step = 0; step < 150; ++step) {
    trained restored(4, assignments, start);
    restored.server.restore(state);
    const int rank = draws.below(4);
    const int staleness = draws.below(4) / 2;
    const auto gradient = draws.below(10) == 0 ? floats{NAN, 0, 0} : random_gradient(draws);
    REQUIRE(restored.feed(rank, staleness, gradient, buffers_of(1, 1)) ==
            unbroken.feed(rank, staleness, gradient, buffers_of(1, 1)));
    REQUIRE(restored.theta() == unbroken.theta());
    REQUIRE(restored.server.seq_due(rank) == unbroken.server.seq_due(rank));
    REQUIRE(restored.server.records().at(rank).rejected ==
            unbroken.server.records().at(rank).rejected);
    REQUIRE(restored.server.records().at(rank).staleness.save() ==
            unbroken.server.records().at(rank).staleness.save());
    state = restored.server.save();
  }
  CHECK(unbroken.server.version() > 10);
}

TEST_CASE("a saved state does not change as training goes on") {
  trained run(1, {"optimizer.momentum=0.9"});
  run.feed(0, 0, {1, 1, 1});
  const auto state = run.server.save();
  run.feed(0, 0, {1, 1, 1});
  CHECK(values_of(state.tensors().at("sgd.velocity")) == floats{1, 1, 1});
}

TEST_CASE("64 rounds in a row of only non-finite gradients are divergence") {
  trained run(2, {GENERATE("protocol.kind=sync", "protocol.kind=async")});
  const auto lose_rounds = [&](int count) {
    for (int push = 0; push < 2 * count; ++push)
      run.feed(push % 2, 0, {NAN, 0, 0});
  };
  lose_rounds(63);
  run.feed(0, 0, {1, 1, 1});
  run.feed(1, 0, {1, 1, 1});
  lose_rounds(63);
  CHECK(!run.server.divergence());
  lose_rounds(1);
  require_mention(run.server.divergence().value_or(""), "64 rounds in a row");
}

TEST_CASE("one broken worker is no divergence, however fast it is") {
  trained run(2, {});
  for (int push = 0; push < 100; ++push)
    run.feed(0, 0, {NAN, 0, 0});
  CHECK(!run.server.divergence());
  CHECK(run.server.records().at(0).rejected.at(outcome::non_finite) == 100);
}

TEST_CASE("an update that overflows is divergence, and leaves the last finite model") {
  trained run(1, {"optimizer.lr=1e30"});
  run.feed(0, 0, {1e30F, 0, 0});
  require_mention(run.server.divergence().value_or(""), "lower optimizer.lr");
  CHECK(run.theta() == floats{1, 2, 3});
  CHECK(run.server.version() == 0);
}

} // namespace starling::test::pipeline_tests
