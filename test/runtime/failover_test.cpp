#include <fmt/ranges.h>

#include <starling/test/support/catch.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::failover_tests {
namespace {

using strings = std::vector<std::string>;

/// A round takes about 12 ms. Every kind of state that a backup must have is in use.
constexpr auto cluster_file = R"(
  run.steps = 400
  model = { kind = "synthetic", parameters = 100 }
  optimizer = { kind = "adamw", schedule = "cosine" }
  worker.momentum = 0.5
  protocol.kind = "sync"
  network = { timeout = "1s", join_timeout = "20s" }
  node = [{ name = "hub", count = 3, servers = 1 }, { name = "edge", count = 4, workers = 1 }]
)";

std::map<int, presence> all_finished() {
  return {{0, presence::finished}, {1, presence::finished}, {2, presence::finished}};
}

simulated_run simulate(const std::string& faults, strings assignments = {}) {
  return simulate_soundly(cluster_file, faults, std::move(assignments));
}

/// Such as "server-1 server-2".
std::string takeovers_in(const simulated_run& run) {
  strings names;
  for (const auto& [time, news] : run.events)
    if (news.kind == event_kind::took_over)
      names.push_back(to_string(news.subject));
  return fmt::to_string(fmt::join(names, " "));
}

} // namespace

TEST_CASE("backups change nothing while the primary lives") {
  const auto run = simulate("");
  CHECK(run.theta() == simulate("", {"node.0.count=1"}).theta());
  CHECK(takeovers_in(run).empty());
  CHECK(run.result.server_states == all_finished());
}

TEST_CASE("losing the primary costs a timeout, a step or two, and no bit of the model") {
  const auto calm = simulate("");
  const std::string kind = GENERATE("crash", "freeze", "partition");
  const std::string lasts = GENERATE("", ", duration = '2s'");
  const auto run =
      simulate("{ kind = '" + kind + "', targets = ['server-0'], at_step = 100" + lasts + " }");
  CAPTURE(kind, lasts);
  CHECK(takeovers_in(run) == "server-1");
  CHECK(run.result.rank == 1);
  CHECK(run.theta() == calm.theta());
  CHECK(run.updates <= 402);
  CHECK(run.seconds < calm.seconds + 1.25);
}

TEST_CASE("the next live server takes over, and one that has restarted can in its turn") {
  const auto run =
      simulate(R"({ kind = 'crash', targets = ['server-0'], at_step = 50, duration = '2s' },
                               { kind = 'crash', targets = ['server-1'], at_step = 20 },
                               { kind = 'crash', targets = ['server-2'], at_step = 300 })");
  CHECK(takeovers_in(run) == "server-2 server-0");
  CHECK(run.theta() == simulate("").theta());
}

TEST_CASE("a primary that restarts without its state, before it is missed, does not start afresh") {
  const auto run =
      simulate("{ kind = 'crash', targets = ['server-0'], at_step = 300, duration = '10ms' }");
  CHECK(takeovers_in(run) == "server-1");
  CHECK(run.updates <= 402);
}

TEST_CASE("a backup that is cut off does not take over when it returns") {
  const auto run =
      simulate("{ kind = 'partition', targets = ['server-1'], at_step = 10, duration = '3s' }");
  CHECK(takeovers_in(run).empty());
  CHECK(run.updates == 400);
}

TEST_CASE("a backup with a minority of the workers does not take over") {
  const auto run = simulate(
      "{ kind = 'partition', targets = ['server-1', 'worker-0'], at = '1s', duration = '2s' }",
      {"aggregation.quorum=3", "node.0.count=2"});
  CHECK(takeovers_in(run).empty());
  CHECK(run.updates == 400);
  // The primary has a quorum without worker-0, and so loses no time.
  CHECK(run.seconds < 1.05 * simulate("", {"aggregation.quorum=3"}).seconds);
}

TEST_CASE("a primary with a minority of the workers stands still, and a backup goes on") {
  const auto run = simulate(
      "{ kind = 'partition', targets = ['server-0', 'worker-0'], at = '1s', duration = '3s' }");
  CHECK(takeovers_in(run) == "server-1");
  CHECK(run.times_of("paused", member::server(0)).size() == 1);
  CHECK(run.updates <= 402);
}

TEST_CASE("a run can lose its machines one by one, down to one server and one worker") {
  const auto run = simulate(R"({ kind = 'crash', targets = ['edge-0'], at_step = 50 },
                               { kind = 'crash', targets = ['hub-0'], at_step = 100 },
                               { kind = 'crash', targets = ['edge-1'], at_step = 150 },
                               { kind = 'crash', targets = ['edge-2'], at_step = 200 },
                               { kind = 'crash', targets = ['hub-1'], at_step = 250 })");
  CHECK(takeovers_in(run) == "server-1 server-2");
  CHECK(run.result.steps == 400);
}

TEST_CASE("a backup that lacks the votes says whose, and what an operator can do") {
  const auto run =
      simulate("{ kind = 'crash', targets = ['hub-0', 'edge-0', 'edge-1', 'edge-2'], at = '1s' }",
               {"node.0.count=2"});
  CHECK(takeovers_in(run).empty());
  require_mention(run.result.end.reason, "the vote of server-0");
  require_mention(run.result.end.reason, "--evict");
}

TEST_CASE("a slow backup holds up no step, and has the last one before the workers go") {
  const auto run = simulate("{ kind = 'bandwidth', targets = ['server-1'], rate = '100kbit' }");
  CHECK(run.seconds < 1.05 * simulate("").seconds);
  CHECK(run.result.server_states == all_finished());
}

TEST_CASE("a backup that would be of no use is reported while the primary lives") {
  const auto warning_of = [](member who, const std::string& fault) {
    for (const auto& [time, news] : simulate(fault).events)
      if (news.kind == event_kind::unprotected && news.subject == who)
        return news.text;
    return std::string();
  };
  const auto primary = member::server(0);
  CHECK(warning_of(primary, "").empty());
  require_mention(warning_of(primary, "{ kind = 'crash', targets = ['hub-1', 'hub-2'] }"),
                  "without a backup");
  require_mention(
      warning_of(primary, "{ kind = 'bandwidth', targets = ['hub-1'], rate = '10kbit' }"),
      "steps ahead of server-1");
  require_mention(
      warning_of(member::server(1), "{ kind = 'partition', targets = ['hub-1'], at = '1s' }"),
      "hears 0 workers");
}

TEST_CASE("a backup with no primary and no workers fails, and has the model") {
  const auto run = simulate(R"({ kind = 'crash', targets = ['server-0', 'edge'], at = '2s' })");
  require_mention(run.result.end.reason, "waited 21s for server-0, or for enough workers");
  CHECK(run.result.steps > 100);
}

} // namespace starling::test::failover_tests
