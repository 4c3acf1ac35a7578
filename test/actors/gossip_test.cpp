#include <numbers>

#include <starling/actors/protocol/transfer.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/peer_scene.hpp>

namespace starling::test::gossip_tests {
namespace {

using namespace std::chrono_literals;
using strings = std::vector<std::string>;
using kernels::term;

constexpr size_t size = 3;

floats noise(uint64_t seed, uint64_t index) {
  random_stream draws(seed, "noise", index);
  floats values(size);
  std::ranges::generate(values, [&] { return static_cast<float>(draws.uniform(-1, 1)); });
  return values;
}

/// Peers that start far apart, and whose gradients stop after their twentieth.
struct wanderers : peer_scene {
  wanderers(int peers, strings assignments, uint64_t seed)
      : peer_scene(
            given(peers, std::move(assignments)), starts_of(peers, seed),
            [](int rank, const assignment& work) {
              return tensor_of(work.batch < 20 ? noise(rank, work.batch) : floats(size));
            },
            seed) {}

  static settings given(int peers, strings assignments) {
    assignments.insert(assignments.begin(),
                       {"optimizer.lr=1", "run.steps=300", "network.timeout=2s"});
    return peer_settings(peers, assignments);
  }

  static std::vector<floats> starts_of(int peers, uint64_t seed) {
    std::vector<floats> starts(static_cast<size_t>(peers));
    for (int rank = 0; rank < peers; ++rank)
      starts[rank] = noise(seed + 100, rank);
    return starts;
  }
};

std::string some_graph(uint64_t seed, int peers) {
  const strings names{"ring",
                      "exponential",
                      "two_way_exponential",
                      "linear",
                      "torus",
                      "static_exponential",
                      peers % 2 == 0 ? "bipartite_exponential" : "complete"};
  return "gossip.topology=" + names[seed % names.size()];
}

double distance_between(const std::map<int, peer_report>& reports) {
  const auto merged = merge_reports(reports).value();
  CHECK(merged.peers == std::ssize(reports));
  return merged.consensus_distance;
}

/// One for each pair of a model's only value and its age, at step 1,000.
std::map<int, peer_report> reports_of(const std::vector<std::pair<float, double>>& models) {
  std::map<int, peer_report> reports;
  for (int rank = 0; const auto& [value, age] : models) {
    reports[rank] = {.head = {.from = member::peer(rank)},
                     .step = 1000,
                     .values = {tensor_of({value}), {tensor_of({value})}},
                     .weight = 1,
                     .age = age,
                     .buffers_age = age};
    ++rank;
  }
  return reports;
}

/// Four peers with gossip off, which stay at 0, 1, 2 and 3 for ever.
struct loners : peer_scene {
  loners()
      : peer_scene(peer_settings(4, {"gossip.enabled=false", "run.steps=1000000"}),
                   {{0}, {1}, {2}, {3}}, [](int, const assignment&) { return tensor_of({0}); }) {
    system.pass(6s);
  }

  void interrupt(std::initializer_list<int> ranks) {
    for (const int rank : ranks)
      tell(rank, halt{{.status = run_status::interrupted}});
  }
};

/// What an incarnation's model must be under `adpsgd`, if it took each transfer once.
floats account_of(const peer_scene& scene, const peer_scene::life& own) {
  std::vector<term> terms{{1, own.assignments.front().values.parameters}};
  for (const auto& gradient : own.gradients)
    terms.push_back({-1, gradient});
  std::map<uint64_t, int64_t> consumed;
  for (const auto& message : own.sent)
    if (const auto* status = std::get_if<transfer_status>(&message))
      consumed[status->head.receiver] = status->arrived_in_order;
  for (const auto& sender : scene.lives) {
    std::set<std::pair<uint64_t, int64_t>> seen;
    for (const auto& message : sender->sent) {
      const auto* next = std::get_if<peer_values>(&message);
      if (next == nullptr || next->what != peer_values::content::share || next->values.empty() ||
          !seen.emplace(next->head.receiver, next->head.number).second)
        continue;
      if (sender.get() == &own)
        terms.push_back({-1, next->values});
      else if (next->head.receiver == own.incarnation &&
               next->head.number <= consumed[sender->incarnation])
        terms.push_back({1, next->values});
    }
  }
  return values_of(kernels::weighted_sum(terms));
}

} // namespace

TEST_CASE("the sum of the models is kept, and they meet once gradients stop", "[scenarios]") {
  const std::string algorithm = GENERATE("algorithm='adpsgd'", "algorithm='dpsgd'",
                                         "algorithm='sgp'", "algorithm='sgp', overlap=true");
  int copies = 0;
  for (uint64_t seed = 0; std::cmp_less(seed, seeds_wanted() / 20); ++seed) {
    const int peers = 2 + static_cast<int>(seed % 8);
    CAPTURE(algorithm, seed, peers);
    wanderers scene(peers,
                    {"gossip={gossip_timeout='30s', " + algorithm + "}", some_graph(seed, peers),
                     "network.timeout=10s", "run.steps=600"},
                    seed);
    // A peer whose start was held up would copy a model, which does not keep the sum.
    while (std::ranges::any_of(scene.lives,
                               [](const auto& next) { return next->assignments.empty(); }))
      REQUIRE(scene.system.step(1min));
    scene.trouble = 0.1 * static_cast<double>(seed % 4);
    const auto reports = scene.finish();
    REQUIRE(std::ssize(reports) == peers);
    CHECK(distance_between(reports) < 1e-4);
    // So would one that heavy loss has left behind, which must be rare.
    if (std::ranges::any_of(scene.lives, [](const auto& next) {
          return std::ranges::count(next->events, event_kind::copied, &event::kind) > 0;
        })) {
      REQUIRE(++copies <= seeds_wanted() / 2000);
      continue;
    }
    std::vector<term> balance;
    double weight = 0;
    for (const auto& [rank, report] : reports) {
      balance.push_back({-static_cast<float>(report.weight), report.values.parameters});
      balance.push_back({1, tensor_of(noise(seed + 100, rank))});
      for (const auto& gradient : scene.lives[rank]->gradients)
        balance.push_back({-1, gradient});
      weight += report.weight;
    }
    require_near(values_of(kernels::weighted_sum(balance)), floats(size), 2e-3);
    CHECK(is_near(weight, peers));
  }
}

TEST_CASE("through deaths and joins, the peers that are left meet and finish", "[scenarios]") {
  const std::string algorithm = GENERATE("adpsgd", "dpsgd", "sgp");
  for (uint64_t seed = 0; std::cmp_less(seed, seeds_wanted() / 20); ++seed) {
    const int peers = 4 + static_cast<int>(seed % 6);
    CAPTURE(algorithm, seed, peers);
    wanderers scene(
        peers, {"gossip.algorithm=" + algorithm, some_graph(seed, peers), "run.steps=1200"}, seed);
    scene.trouble = 0.1 * static_cast<double>(seed % 4);
    while (std::ranges::any_of(scene.lives,
                               [](const auto& next) { return next->assignments.size() < 10; }))
      REQUIRE(scene.system.step(1min));
    const int dead = static_cast<int>(seed % 3);
    const int reborn = dead + peers / 2;
    scene.kill(dead);
    scene.kill(reborn);
    scene.system.pass(seed % 2 == 0 ? 50ms : 2500ms);
    scene.start(reborn, {100, 100, 100});
    const auto reports = scene.finish();
    REQUIRE(std::ssize(reports) == peers - 1);
    CHECK(distance_between(reports) < 1e-4);
    CHECK(std::abs(values_of(scene.current[reborn]->assignments.front().values.parameters)[0]) <
          30);
    for (const auto& own : algorithm == "adpsgd" ? scene.current : decltype(scene.current)())
      if (own && std::ranges::count(own->events, event_kind::copied, &event::kind) ==
                     (own->rank == reborn ? 1 : 0)) // A later copy replaces the model.
        require_near(values_of(own->checkpoint.value().any("model.values")),
                     account_of(scene, *own), 2e-3);
  }
}

TEST_CASE("a push-sum peer that only gives keeps its weight, and so the length of its steps") {
  wanderers scene(
      4,
      {"gossip={algorithm='sgp', topology='ring', peers_per_step=1, gossip_timeout='1s'}",
       "network.timeout=1min"},
      0);
  scene.system.pass(100ms);
  scene.kill(0);
  scene.system.pass(40s);
  scene.tell(1, halt{});
  const double weight = scene.current[1]->result.value().peers.at(1).weight;
  CHECK((weight >= 0.5 && weight <= 1));
}

TEST_CASE("stale models and stale buffers are left out of the mean") {
  auto reports = reports_of({{2, 1000}, {100, 800}, {4, 950}});
  reports[2].buffers_age = 10;
  const auto merged = merge_reports(reports).value();
  CHECK(merged.peers == 2);
  CHECK(values_of(merged.model.parameters) == floats{3});
  CHECK(values_of(merged.model.buffers.reals) == floats{2});
}

TEST_CASE("where f peers may lie, fewer than 2f + 1 models are never merged") {
  using models = std::vector<std::pair<float, double>>;
  const auto [given, liars, value, count] = GENERATE(table<models, int, float, int>(
      {{{{1, 1000}, {-99, 1000}}, 1, 1, 1},
       {{{1, 1000}, {2, 1000}, {99, 1000}}, 1, 2, 3},
       {{{1, 1000}, {2, 1000}, {99, 1000}, {99, 1000}}, 2, 1, 1},
       {{{1, 1000}, {2, 1000}, {99, 1e30}}, 1, 2, 3}, // A liar cannot make the others stale.
       {{{1, 1000}, {50, 10}, {99, 1000}}, 1, 1, 1},
       {{{50, 10}, {1, 1000}, {2, 1000}, {99, 1000}}, 1, 2, 3}}));
  CAPTURE(given, liars);
  const auto merged = merge_reports(reports_of(given), liars, 0).value();
  CHECK(values_of(merged.model.parameters) == floats{value});
  CHECK(merged.peers == count);
}

TEST_CASE("peers that are stopped merge their models, and wait only briefly for the dead") {
  loners scene;
  const bool is_one_dead = GENERATE(false, true);
  if (is_one_dead)
    scene.kill(0);
  else
    scene.interrupt({0});
  scene.system.pass(200ms);
  scene.interrupt({3, 2, 1});
  scene.system.pass(is_one_dead ? 15s : 100ms);
  const auto& result = scene.current[is_one_dead ? 1 : 0]->result.value();
  CHECK(result.end.status == run_status::interrupted);
  CHECK(values_of(merge_reports(result.peers).value().model.parameters) ==
        floats{is_one_dead ? 2 : 1.5F});
  CHECK(scene.current[3]->result.value().is_spare);
  CHECK(scene.current[3]->checkpoint.has_value());
}

TEST_CASE("a peer that is stopped alone leaves within seconds, and the others train on") {
  loners scene;
  const int rank = GENERATE(0, 2);
  scene.interrupt({rank});
  scene.system.pass(5s);
  CHECK(scene.current[rank]->result.value().peers.size() == 1);
  CHECK(!scene.current[rank]->result.value().is_spare);
  const auto steps = scene.current[1]->assignments.size();
  scene.system.pass(1s);
  CHECK(scene.current[1]->assignments.size() > steps);
}

TEST_CASE("the learning rate can be set, and gossip switched off and on, as training goes on") {
  const std::string algorithm = GENERATE("adpsgd", "dpsgd", "sgp");
  CAPTURE(algorithm);
  peer_scene scene(
      wanderers::given(2, {"gossip.algorithm=" + algorithm}), {{0}, {0}},
      [](int rank, const assignment&) { return tensor_of({rank == 0 ? 1.0F : -1.0F}); });
  const auto gap = [&] {
    const auto at = [&](int rank) {
      return values_of(scene.current[rank]->assignments.back().values.parameters)[0];
    };
    return at(1) - at(0);
  };
  const auto tell_both = [&](auto order) {
    for (const int rank : {0, 1})
      scene.tell(rank, order);
    scene.system.pass(500ms);
  };
  scene.system.pass(500ms);
  CHECK(gap() < 10);
  tell_both(set_gossip{false});
  CHECK(gap() > 50);
  tell_both(set_learning_rate{0});
  const float apart = gap();
  tell_both(set_learning_rate{NAN});
  CHECK(gap() == apart);
  tell_both(set_gossip{true});
  CHECK(std::abs(gap()) < 1e-3);
  CHECK(scene.finish().size() == 2);
}

TEST_CASE("spectral gaps are those of the textbook") {
  const auto gap_of = [](int peers, const std::string& keys) {
    return spectral_gap(peer_settings(peers, {"gossip={" + keys + "}"}).gossip->graph);
  };
  const double ring = 1 - (1 + 2 * std::cos(2 * std::numbers::pi / 7)) / 3;
  CHECK(is_near(gap_of(7, "topology='ring'"), ring));
  CHECK(is_near(gap_of(7, "topology='torus'"), ring));
  CHECK(is_near(gap_of(16, "topology='torus'"), 0.4));
  CHECK(is_near(gap_of(8, "topology='static_exponential'"), 0.5));
  CHECK(is_near(gap_of(9, "topology='complete'"), 1));
  CHECK(is_near(gap_of(1024, "topology='exponential'"), 1));
  CHECK(is_near(gap_of(1, ""), 1));
}

TEST_CASE("a graph or a setting that cannot work is refused with its reason") {
  const auto [assignments, mention] = GENERATE(table<strings, std::string>(
      {{{"gossip={topology='edges', edges=[[0, 1], [2, 3]]}"},
        "no path leads from peer-0 to peer-2"},
       {{"gossip={topology='edges', directed=true, edges=[[0, 1], [1, 2], [2, 3]]}"},
        "from peer-1 to peer-0"},
       {{"gossip={topology='edges', edges=[[0, 1], [1, 0]]}"}, "[1, 0] is there twice"},
       {{"gossip={topology='edges', edges=[[2, 2]]}"}, "does not join two peers"},
       {{"gossip={topology='edges', edges=[[0, 4]]}"}, "from 0 to 3"},
       {{"gossip={algorithm='dpsgd', topology='edges', mixing='uniform', edges=[[0, 1], [0, 2], "
         "[0, 3]]}"},
        "receive more than they give"},
       {{"gossip.mixing=metropolis"}, "needs a static graph"},
       {{"gossip={algorithm='choco', topology='exponential'}", "compression.kind=sign"},
        "choco needs a static graph"},
       {{"gossip.algorithm=choco"}, "choco needs a codec"},
       {{"compression.kind=sign"}, "do not survive compression"},
       {{"gossip.clip_radius=1"}, R"(only for algorithm = "clipped_gossip")"},
       {{"gossip.algorithm=sgp", "aggregation.rule=median"}, R"(gossip.algorithm = "learn")"},
       {{"gossip.algorithm=learn", "aggregation={rule='krum', byzantine=1}"}, "needs n = 5"},
       {{"protocol.kind=sync"}, "the nodes run peers"},
       {{"node.0.servers=1"}, "keep one kind of cluster"}}));
  require_mention(message_of<config::error>([&, keys = assignments] { peer_settings(4, keys); }),
                  mention);
}

} // namespace starling::test::gossip_tests
