#include <fmt/format.h>

#include <starling/runtime/node/plan/forecast.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::streaming_tests {
namespace {

using namespace std::chrono_literals;
using strings = std::vector<std::string>;

constexpr auto cluster_file = R"(
  run.steps = 12
  model.kind = "linear"
  data = { kind = "regression", batch = 4, features = 2000 }
  worker = { local_steps = 8, optimizer.lr = 0.0002 }
  streaming.fragments = 4
  network.timeout = "1s"
  node = [{ name = "hub", servers = 1 }, { name = "edge", count = 4, workers = 1 }]
)";

/// The model has 0.4 MB, which takes four workers 1.3 s each way.
constexpr auto thin_link = R"(
  run.steps = 20
  model = { kind = "synthetic", parameters = 100000 }
  worker = { local_steps = "auto", optimizer.lr = 0.001 }
  simulation = { step_time = "50ms", bandwidth = "10Mbit", latency = "100ms" }
  node = [{ name = "hub", servers = 1 }, { name = "edge", count = 4, workers = 1 }]
)";

constexpr auto unlike_machines =
    "node=[{name='hub',servers=1},{name='a',count=2,workers=1},"
    "{name='b',workers=1,simulation.step_time='150ms'},"
    "{name='c',workers=1,simulation.step_time='500ms'}]";

strings with(strings assignments, const strings& more) {
  assignments.insert(assignments.end(), more.begin(), more.end());
  return assignments;
}

simulated_run finished(const char* text, strings assignments, const std::string& faults = "") {
  auto run = simulate_soundly(text, faults, std::move(assignments));
  CAPTURE(run.result.end.reason);
  REQUIRE(run.result.end.status == run_status::finished);
  return run;
}

double share_computing(const worker_record& record) {
  return seconds_in(record.computing) / seconds_in(record.computing + record.waiting);
}

double least_share_computing(const simulated_run& run) {
  return std::ranges::min(run.result.records | std::views::values |
                          std::views::transform(share_computing));
}

/// How many steps' worth the model of `thin_link` has moved. Each takes 0.1% off it.
double steps_behind(const simulated_run& run) {
  const double start = kernels::norm(make_learner(run.run.task)->initial_weights().parameters);
  return std::log(kernels::norm(run.result.final_model.parameters) / start) / std::log(0.999);
}

double round_seconds(const simulated_run& run, size_t from, size_t to) {
  return (run.step_seconds.at(to) - run.step_seconds.at(from)) / static_cast<double>(to - from);
}

} // namespace

TEST_CASE("fragments cover the model once, in whole rows") {
  random_stream draws(1, "cuts");
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<slice> tensors(1 + draws.below(6));
    std::vector<size_t> left;
    for (auto& own : tensors) {
      own.row_size = 1 + draws.below(50);
      left.push_back(own.size = own.row_size * draws.below(400));
    }
    const size_t count = 1 + draws.below(32);
    const auto fragments = cut_into_fragments(tensors, count);
    REQUIRE(fragments.size() <= count);
    for (size_t end = 0; const auto& [place, slices, indices] : fragments) {
      REQUIRE(place.first == end);
      for (size_t at = 0; const auto& own : slices) {
        REQUIRE(own.size % own.row_size == 0);
        left.at(indices.at(at++)) -= own.size;
        end += own.size;
      }
      REQUIRE(place.first + place.size == end);
    }
    REQUIRE(std::ranges::max(left) == 0);
  }
}

TEST_CASE("one fragment without a delay gives the bits of local steps") {
  const auto keys = GENERATE(
      strings{}, strings{"optimizer={lr=0.7,momentum=0.9,nesterov=true,schedule='cosine'}"},
      strings{"worker.optimizer={kind='adamw',schedule='linear',warmup=5}", "worker.clip=0.1"},
      strings{"compression={kind='int4',download='int4'}"}, strings{"compression.kind=sparseloco"},
      strings{"compression={kind='local_topk',k=700}", "optimizer.weight_decay=0.01"},
      strings{"aggregation={rule='median',byzantine=1,quorum=4}"},
      strings{"exchange.kind=partitioned", "compression.kind=int8"},
      strings{"model={kind='cnn'}", "data={batch=2}", "run.steps=2", "worker.local_steps=2"});
  CAPTURE(keys);
  const auto plain = finished(cluster_file, with(keys, {"streaming="})).result;
  const auto streamed =
      finished(cluster_file, with(keys, {"streaming={fragments=1,delay=0}"})).result;
  CHECK(have_same_bits(streamed.final_model, plain.final_model));
  CHECK(streamed.examples == plain.examples);
}

TEST_CASE("with a fixed delay, neither timing nor the exchange changes a bit") {
  const strings keys{fmt::format("streaming.delay={}", GENERATE(0, 3, 8)), "optimizer.momentum=0.5",
                     "compression={kind='int8',block_size=16}"};
  const auto calm = finished(cluster_file, keys).theta();
  const auto troubled =
      with(keys, {"simulation={jitter=0.9,latency='30ms',serialize=true}", "network.timeout=10s"});
  const auto* lossy = "{kind='drop',probability=0.1},{kind='duplicate',probability=0.2}";
  CHECK(finished(cluster_file, troubled, lossy).theta() == calm);
  CHECK(finished(cluster_file, with(troubled, {"exchange.kind=partitioned"}), lossy).theta() ==
        calm);
}

TEST_CASE("a run that is stopped with fragments under way resumes to the same bits") {
  const auto keys = with(
      {"streaming.delay=5", "simulation.latency=15ms", "optimizer.momentum=0.5",
       "worker.optimizer.kind=adamw"},
      GENERATE(strings{}, strings{"compression.kind=int4"}, strings{"exchange.kind=partitioned"}));
  const auto whole = finished(cluster_file, keys);
  for (int part = 2; part < 20; ++part) {
    const auto at = std::chrono::duration_cast<duration>(1s * whole.seconds * part / 20);
    const simulated_run resumed(cluster_file, keys, at);
    CAPTURE(keys, part, resumed.violations);
    REQUIRE(resumed.violations.empty());
    REQUIRE(resumed.result.examples == whole.result.examples);
    REQUIRE(have_same_bits(resumed.result.final_model, whole.result.final_model));
  }
}

TEST_CASE("auto rounds hide a thin link, and follow it when it falls to a third") {
  const auto run =
      finished(thin_link, {}, "{kind='bandwidth',rate='3.3Mbit',targets=['server-0'],at_step=10}");
  CHECK(least_share_computing(run) > 0.9);
  CHECK(round_seconds(run, 2, 8) == Approx(1.6).margin(0.3));
  CHECK(round_seconds(run, 12, 18) == Approx(4.5).margin(0.7));
  const auto told = run.times_of("tuned", member::server(0));
  REQUIRE(told.size() == 2);
  CHECK(told[1] > run.step_seconds[9]);
  CHECK(told[1] <= run.step_seconds[14]);
  CHECK(finished(thin_link, {}).trace == finished(thin_link, {}).trace);
}

TEST_CASE("no worker waits for a slow one, and the fast ones count for more") {
  const auto keys = GENERATE(strings{}, strings{"worker.local_steps=60", "streaming={}"});
  CAPTURE(keys);
  const auto run = finished(thin_link, with(keys, {unlike_machines, "run.steps=40"}),
                            "{kind='crash',targets=['worker-1'],at='60s',duration='2s'}");
  CHECK(least_share_computing(run) > 0.9);
  for (const auto& [rank, record] : run.result.records)
    CHECK(record.applied >= 35);
}

TEST_CASE("a fragment is weighted by the steps behind it") {
  // Two workers take about 30 a round, and two others about 3.
  const auto run = finished(
      thin_link, {unlike_machines, "node.2.simulation.step_time=500ms", "streaming.fragments=2",
                  "worker.local_steps=30", "model.parameters=1000", "simulation.latency=1ms"});
  CHECK(steps_behind(run) > 0.7 * 600); // Unweighted, it would be 0.55 at most.
}

TEST_CASE("by default, a change makes up for half of the steps that mixing has dropped") {
  const auto steps_in_result = [](const strings& keys) {
    return steps_behind(finished(
        thin_link,
        with({"worker.local_steps=16", "streaming.delay=6", "model.parameters=1000"}, keys)));
  };
  CHECK(steps_in_result({}) == Approx(320 - 20 * 1.5).epsilon(0.03));
  CHECK(steps_in_result({"streaming.mix=0.5"}) == Approx(320 - 20 * 3).epsilon(0.03));
}

TEST_CASE("auto local steps end with the epochs") {
  const auto run = finished(
      cluster_file, {"run={epochs=40}", "worker.local_steps=auto",
                     "simulation={jitter=0,latency='20ms'}", "worker.optimizer.schedule=cosine"});
  for (const auto& [rank, record] : run.result.records)
    CHECK(seconds_in(record.computing) == Approx(200 * 0.01).epsilon(0.03));
}

TEST_CASE("the forecast is near what the simulator finds") {
  const auto keys = GENERATE(
      strings{}, strings{"worker.local_steps=16"}, strings{"worker.local_steps=16", "streaming={}"},
      strings{"worker.local_steps=40", "streaming.delay=4"}, strings{"compression.kind=sparseloco"},
      strings{"worker.local_steps=16", "streaming={}", "exchange.kind=partitioned"},
      strings{"worker=", "compression={kind='int8',download='int8'}"});
  CAPTURE(keys);
  const auto run = finished(thin_link, keys);
  const auto expected = forecast_of(run.run, {10e6 / 8, 200ms, 50ms});
  CHECK(round_seconds(run, 2, 17) == Approx(seconds_in(expected.round_time)).epsilon(0.2));
}

TEST_CASE("a robust rule outvotes a liar's fragments") {
  const strings keys{"node.1.count=7",
                     "run.steps=30",
                     "model.parameters=400",
                     "worker.optimizer.lr=0.02",
                     "simulation.latency=1ms",
                     GENERATE("worker.local_steps=auto", "worker.local_steps=8"),
                     "streaming={}"};
  const auto attack =
      fmt::format("{{kind='attack',attack='{}',targets=['worker-0']}}", GENERATE("random", "alie"));
  const auto defended = with(keys, GENERATE(strings{"aggregation.byzantine=1"},
                                            strings{"aggregation.byzantine=1", "node.0.count=2",
                                                    "exchange.kind=partitioned"}));
  CAPTURE(defended, attack);
  CHECK(kernels::norm(finished(thin_link, defended, attack).result.final_model.parameters) < 1);
}

TEST_CASE("streaming that diverges says so") {
  const auto run = simulate_soundly(cluster_file, "", {"worker.optimizer.lr=1e9", "run.steps=100"});
  CHECK(run.result.end.has_diverged);
}

TEST_CASE("streaming ends, and learns, under random faults") {
  for (int seed = 0; seed < seeds_wanted(); ++seed) {
    random_stream draws(seed, "streaming");
    const auto pick = [&](const strings& choices) {
      return choices.at(draws.below(std::ssize(choices)));
    };
    strings keys{fmt::format("run={{steps=40,checkpoint_every=3,seed={}}}", seed),
                 "model.parameters=300",
                 "worker.optimizer.lr=0.03",
                 "network.timeout=500ms",
                 fmt::format("simulation={{latency='{}ms',jitter=0.5}}", 1 + draws.below(30)),
                 fmt::format("streaming.fragments={}", 1 + draws.below(9)),
                 pick({"node.0.count=1", "node.0.count=3"}),
                 pick({"exchange.kind=star", "exchange.kind=partitioned",
                       "compression={kind='int4',download='int8'}",
                       "compression={kind='sparseloco',k=0.2}"}),
                 pick({"run.threads=1", "aggregation.quorum=3", "aggregation.deadline=40ms"})};
    if (const int mode = draws.below(3); mode > 0)
      keys = with(keys, {"worker.local_steps=6",
                         mode == 1 ? "streaming.delay=auto"
                                   : fmt::format("streaming.delay={}", draws.below(7))});
    const bool is_open = draws.below(4) == 0;
    if (is_open)
      keys = with(keys, {"node.1.open=true", "node.1.simulation.lifetime=2s"});
    std::string faults = "{kind='drop',probability=0.03}";
    for (int count = 0; count < 3; ++count)
      faults += fmt::format(
          ",{{kind='{}',targets=['{}'],at='{}ms',duration='{}ms'}}", pick({"crash", "freeze"}),
          is_open ? "server-0" : pick({"server-0", "worker-0", "worker-1", "worker-3"}),
          1000 * count + 100 + draws.below(400), 1 + draws.below(450) + 600 * draws.below(2));
    CAPTURE(seed, keys, faults);
    REQUIRE(kernels::norm(finished(thin_link, keys, faults).result.final_model.parameters) <
            4); // From 10.
  }
}

} // namespace starling::test::streaming_tests
