// A real server and real workers, over a link that loses, repeats and reorders.

#include <starling/actors/server/server.hpp>
#include <starling/actors/worker/ledger.hpp>
#include <starling/actors/worker/worker.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test::feedback_tests {
namespace {

using namespace std::chrono_literals;

constexpr size_t size = 40;
constexpr int workers = 4;

/// Whole numbers, so that sums are exact in any order.
tensor gradient_of(int worker, int64_t batch) {
  random_stream draws(static_cast<uint64_t>(worker), "gradient", static_cast<uint64_t>(batch));
  floats values(size);
  std::ranges::generate(values, [&] { return static_cast<float>(draws.below(21) - 10); });
  return tensor_of(values);
}

struct chaos : recorder {
  chaos(virtual_system& clock, uint64_t seed) : system(clock), draws(seed, "chaos") {}

  void carry(packet message) override {
    const auto head = head_of(message);
    if (const auto* up = std::get_if<push>(&message))
      pushed.emplace(head.from.rank, up->seq);
    // Worker 0 is cut off for long enough to be written off, again and again.
    const bool is_cut_off = (head.from == member::worker(0) || head.to == member::worker(0)) &&
                            system.now() / 700ms % 3 == 2;
    for (int copies = draws.uniform() < 0.2 ? 2 : 1; copies > 0; --copies)
      if (!is_cut_off && draws.uniform() > 0.15)
        system.after(draws.below(1 + draws.below(60)) * 1ms, [this, message] { arrive(message); });
  }

  void arrive(const packet& message) const { deliver(addresses.at(head_of(message).to), message); }

  bool stepped(const update_record& update, const weights& model) override {
    models.insert(values_of(model.parameters));
    return recorder::stepped(update, model);
  }

  void checkpointed(member who, saved_state state) override { saved[who] = std::move(state); }

  virtual_system& system;
  random_stream draws;
  std::map<member, caf::actor_addr> addresses;
  std::set<std::pair<int, int64_t>> pushed;
  std::map<member, saved_state> saved;
  std::set<floats> models{floats(size)};
  int strange_models = 0; ///< That a worker computed at, and the server never had.
};

struct scripted_trainer : trainer {
  scripted_trainer(chaos& around, int worker) : world(around), rank(worker) {}

  void assign(assignment work) override {
    world.strange_models += world.models.contains(values_of(work.values.parameters)) ? 0 : 1;
    world.system.after(world.draws.below(20) * 1ms, [this, work] {
      caf::anon_send(caf::actor_cast<member_actor>(world.addresses.at(member::worker(rank))),
                     contribution{gradient_of(rank, work.batch), {}, 1, 0, work.id});
    });
  }

  chaos& world;
  int rank;
};

std::shared_ptr<chaos> play(test_system& system, const settings& given, uint64_t seed) {
  auto world = std::make_shared<chaos>(system, seed);
  const auto timing = liveness_timing::of(given.cluster.network);
  const identity server{member::server(0), 1, timing};
  world->addresses[server.self] = system.start(server,
                                               make_server({.own = server,
                                                            .host = world,
                                                            .training = given.training,
                                                            .start = {tensor::zeros(size)}}),
                                               world);
  for (int rank = 0; rank < workers; ++rank) {
    const identity own{member::worker(rank), 1, timing};
    world->addresses[own.self] =
        system.start(own,
                     make_worker({.own = own,
                                  .host = world,
                                  .sizes = {.parameters = size},
                                  .compressed = given.training.compressed,
                                  .recall = [](int64_t) { return std::nullopt; }}),
                     world, std::make_shared<scripted_trainer>(*world, rank));
  }
  while ((!world->result || world->worker_endings.size() < workers) && system.step(1h)) {
  }
  return world;
}

} // namespace

TEST_CASE("whatever the link does, applied + in flight + residual is the sum of the gradients") {
  const bool is_sync = GENERATE(false, true);
  const std::string codec =
      GENERATE("kind='local_topk', k=3", "kind='local_topk', k=3, download='topk'",
               "kind='int8', download='fp16'", "kind='sign'");
  // Either way, a gradient that is applied moves the model by exactly itself.
  const auto rule =
      is_sync
          ? std::vector<std::string>{"protocol.kind=sync", "aggregation.quorum=2", "optimizer.lr=2"}
          : std::vector<std::string>{"staleness={rule='bounded', limit=2}", "optimizer.lr=1"};
  auto assignments = rule;
  assignments.insert(assignments.end(), {"compression={" + codec + "}", "run.steps=150",
                                         "network={timeout='400ms', join_timeout='5s'}"});
  const settings given(workers, assignments);
  const gradient_filter filter({}, given.training.compressed, size);
  for (uint64_t seed = 0; seed < 8; ++seed) {
    CAPTURE(is_sync, codec, seed);
    test_system system;
    const auto world = play(system, given, seed);
    const auto& result = world->result.value();
    REQUIRE(result.steps == 150);
    std::vector<kernels::term> sum;
    for (const auto& [worker, seq] : world->pushed)
      sum.push_back({1, gradient_of(worker, seq - 1)});
    std::vector<kernels::term> found{{-1, result.final_model.parameters}};
    int64_t applied = 0;
    for (int rank = 0; rank < workers; ++rank) {
      auto book = ledger::load(world->saved.at(member::worker(rank)), tensor::zeros(size));
      book.settle({.next_seq = INT64_MAX, .kept_seq = result.records.at(rank).kept_seq}, filter);
      found.push_back({1, book.settled().filter.residual});
      applied += result.records.at(rank).applied;
    }
    CHECK(applied < std::ssize(sum) - 10); // Many were unused, and had to be taken back.
    const bool is_exact = codec.starts_with("kind='local_topk'");
    require_near(values_of(kernels::weighted_sum(found)), values_of(kernels::weighted_sum(sum)),
                 is_exact ? 0 : 0.01, 0);
    CHECK((world->strange_models == 0) == (codec.find("download") == codec.npos));
  }
}

} // namespace starling::test::feedback_tests
