// Whole runs of a real server and real workers, in virtual time.

#include <caf/actor_clock.hpp>

#include <starling/actors/server.hpp>
#include <starling/actors/worker.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>
#include <starling/test/support/regression.hpp>

namespace starling::test::training_tests {
namespace {

using namespace std::chrono_literals;
using strings = std::vector<std::string>;

constexpr int workers = 10;
constexpr int64_t batch_size = 8;

/// Loses and repeats each message with the probability `unreliability`, and delays it at random.
class flaky_network : public link {
public:
  flaky_network(caf::actor_system& system, double unreliability, uint64_t seed)
      : system_(system), unreliability_(unreliability), draws_(seed, "network") {}

  void carry(packet message) override {
    const int copies =
        (draws_.uniform() < unreliability_ ? 0 : 1) + (draws_.uniform() < unreliability_ ? 1 : 0);
    for (int copy = 0; copy < copies; ++copy)
      std::visit([&](const auto& typed) { deliver_later(typed.head.to, typed, 1ms); }, message);
  }

  template <class Message>
  void deliver_later(member to, Message message, duration delay_max) {
    auto& clock = system_.clock();
    clock.schedule_message(
        clock.now() + duration(draws_.below(delay_max.count())),
        caf::actor_cast<caf::strong_actor_ptr>(addresses.at(to)),
        caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, std::move(message)));
  }

  std::map<member, caf::actor_addr> addresses;

private:
  caf::actor_system& system_;
  double unreliability_;
  random_stream draws_;
};

struct regression_trainer : trainer {
  regression_trainer(const regression& given, flaky_network& clock, int own_rank)
      : problem(&given), network(&clock), rank(own_rank) {}

  void assign(assignment work) override {
    const auto gradient = problem->gradient(work.values.parameters, work.batch + rank, batch_size);
    network->deliver_later(member::worker(rank), contribution{gradient, {}, batch_size, 0, work.id},
                           20ms);
  }

  const regression* problem;
  flaky_network* network;
  int rank;
};

run_result train(const regression& problem, const strings& assignments, double unreliability,
                 uint64_t seed = 1) {
  const settings given(workers, assignments);
  const auto beat = pace::of(given.cluster.network);
  const weights start{tensor::zeros(problem.rows[0].size())};
  test_system system;
  const auto network = std::make_shared<flaky_network>(system.get(), unreliability, seed);
  const auto seen = std::make_shared<recorder>();
  const auto hub = member::server(0);
  network->addresses[hub] =
      system
          .start(spawn_server(system.get(),
                              {outlet(hub, 1, network), seen, given.training, start, {}, beat}))
          .address();
  for (int rank = 0; rank < workers; ++rank) {
    const auto self = member::worker(rank);
    const auto computer = std::make_shared<regression_trainer>(problem, *network, rank);
    network->addresses[self] =
        system
            .start(spawn_worker(system.get(), {outlet(self, 1, network), seen, computer,
                                               flat_sizes::of(start), given.cluster.worker, beat}))
            .address();
  }
  for (int minutes = 0; minutes < 1000 && !seen->result; ++minutes)
    system.pass(1min);
  const auto result = seen->result.value_or(run_result{.end = {run_status::failed, "hung"}});
  REQUIRE(result.end.reason.empty());
  REQUIRE(result.steps == given.training.steps);
  return result;
}

double relative_error(const run_result& result, const floats& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; const float value : result.final_model.parameters.values()) {
    error += std::pow(value - expected[i], 2);
    size += std::pow(expected[i++], 2);
  }
  return std::sqrt(error / size);
}

} // namespace

TEST_CASE("each rule reaches the minimum-norm solution") {
  // Three times the pushes that each rule needs on a round-robin schedule.
  strings assignments =
      GENERATE(strings{"staleness.rule=none", "run.steps=6300"},
               strings{"staleness.rule=bounded", "staleness.limit=12", "run.steps=6300"},
               strings{"staleness.rule=dasgd", "run.steps=6300"},
               strings{"staleness.rule=dasgd", "staleness.carry=false", "run.steps=12300"},
               strings{"staleness.rule=asap", "optimizer.lr=0.00058", "run.steps=12300"},
               strings{"staleness.rule=sa_asgd", "run.steps=52500"},
               strings{"staleness.softsync=2", "optimizer.momentum=0.5", "run.steps=6300"},
               strings{"protocol.kind=sync", "aggregation.quorum=8", "run.steps=6300"});
  INFO(assignments[0]);
  assignments.insert(assignments.begin(), "optimizer.lr=0.00116"); // 1.9/σ_max(X)².
  const auto problem = regression::random(80, 200);
  const auto result = train(problem, assignments, 0);
  CHECK(relative_error(result, problem.nearest_solution(floats(201))) < 1e-3);
  staleness_statistics staleness;
  for (const auto& record : result.records)
    staleness.merge(record.staleness);
  CHECK(staleness.summarise({}).value_or(staleness_summary{}).max > 0);
}

TEST_CASE("loss, repeats and reordering do not change a synchronous run") {
  const auto problem = regression::random(80, 20);
  const strings assignments{"protocol.kind=sync", "run.steps=60", "worker.momentum=0.5"};
  const auto clean = train(problem, assignments, 0);
  const auto flaky = train(problem, assignments, 0.2, GENERATE(1, 2, 3));
  CHECK(values_of(flaky.final_model.parameters) == values_of(clean.final_model.parameters));
  CHECK(flaky.records[0].rejected.at(outcome::duplicate) > 0);
  CHECK(flaky.bytes_up > clean.bytes_up);
}

TEST_CASE("loss, repeats and reordering do not keep an asynchronous run from its solution") {
  const auto problem = regression::random(80, 200);
  const auto result =
      train(problem, {"staleness.rule=dasgd", "optimizer.lr=0.00116", "run.steps=6300"}, 0.2);
  CHECK(relative_error(result, problem.nearest_solution(floats(201))) < 1e-3);
}

} // namespace starling::test::training_tests
