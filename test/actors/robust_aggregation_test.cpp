// A server and its pipeline among workers that lie.

#include <starling/actors/algorithms/aggregation/quorum_collector.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/server_scene.hpp>

namespace starling::test::defence_tests {
namespace {

using namespace std::chrono_literals;
using strings = std::vector<std::string>;
using scene = server_scene;

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

strings median_and(strings more) {
  more.insert(more.begin(),
              {"protocol.kind=sync", "aggregation.rule=median", "aggregation.byzantine=1"});
  return more;
}

floats theta_of(const scene& s) {
  return values_of(s.seen->snapshot.parameters);
}

} // namespace

TEST_CASE("first_q takes each sender's first reply to a round, in order, and none that is old") {
  quorum_collector<char> replies;
  CHECK(replies.add(7, 1, 'a'));
  CHECK(!replies.add(7, 1, 'x'));
  CHECK(replies.add(2, 1, 'b'));
  CHECK(!replies.round_reached_by(3));
  CHECK(replies.add(5, 1, 'c'));
  CHECK(replies.add(0, 1, 'd'));
  CHECK(replies.round_reached_by(3) == 1);
  CHECK(replies.first(3, 1) == std::vector{'a', 'b', 'c'});
  replies.close(1);
  CHECK(!replies.add(1, 1, 'x'));
  CHECK(replies.size() == 0);
}

TEST_CASE("in first_q, a sender has one seat however far ahead it claims to be") {
  quorum_collector<char> replies;
  replies.add(0, 1, 'a');
  for (int64_t round = 1; round < 1000; ++round)
    replies.add(1, round, 'l');
  CHECK(replies.size() == 2);
  CHECK(replies.round_reached_by(2) == 1);
  CHECK(!replies.add(1, 5, 'x'));
  replies.close(1);
  CHECK(replies.first(2, 2) == std::vector{'l'});
}

TEST_CASE("a round closes on the q-th worker, and a liar who answers twice counts once") {
  scene s(4, median_and({}));
  s.start().push_from(3, 1, 0, {1e30F, 1e30F});
  s.push_from(3, 1, 0, {1e30F, 1e30F});
  s.push_from(3, 2, 0, {1e30F, 1e30F});
  s.push_from(0, 1, 0, {1, 2});
  CHECK(s.seen->updates.empty());
  s.push_from(1, 1, 0, {3, 4});
  CHECK(theta_of(s) == floats{7, 16});
  s.push_from(2, 1, 0);
  CHECK(s.interrupt().records.at(2).rejected == std::map<outcome, int64_t>{{outcome::stale, 1}});
}

TEST_CASE("a liar moves neither the buffers, nor the count of examples, nor the loss") {
  pipeline server(settings(4, median_and({})).training, {tensor_of({0}), buffers_of(0, 0)});
  const double wild = GENERATE(-1e300, 1e300, std::numeric_limits<double>::quiet_NaN());
  for (int rank = 0; rank < 3; ++rank)
    server.judge({.head = {.from = member::worker(rank)},
                  .seq = 1,
                  .gradient = tensor_of({1}),
                  .buffers = rank == 0 ? buffers_of(-3e38F, -1'000'000) : buffers_of(10, 1),
                  .examples = rank == 0 ? 2'000'000'000 : 8,
                  .loss = rank == 0 ? wild : 0.5},
                 4);
  const auto update = server.advance(4).value();
  CHECK(std::pair(update.examples, update.loss) == std::pair<int64_t, double>(24, 0.5));
  CHECK(values_of(server.model().buffers.reals) == floats{1});
  CHECK(*server.model().buffers.integers.data<int64_t>() == 1);
}

TEST_CASE("a liar's count of its bytes is not believed") {
  scene s(4, median_and({}));
  s.start().local(heartbeat{{member::worker(0), member::server(0), 1, uint64_t{1} << 60U}});
  CHECK(s.interrupt().bytes_up < 1000);
}

TEST_CASE("up to f rows that are not finite are screened, and more lose the round") {
  scene s(4, median_and({}));
  s.start().push_from(0, 1, 0, {not_a_number, 0});
  s.push_from(1, 1, 0, {1, 2});
  s.push_from(2, 1, 0, {3, 4});
  CHECK(theta_of(s) == floats{8, 17});
  for (int64_t seq = 2; seq < 66; ++seq)
    for (int rank = 0; rank < 3; ++rank)
      s.push_from(rank, seq, 1, {rank < 2 ? not_a_number : 1, 0});
  const auto result = s.interrupt();
  CHECK(result.steps == 1);
  require_mention(
      result.end.reason,
      "64 rounds in a row were lost to non-finite gradients, last from worker-0 and worker-1");
}

TEST_CASE("as workers leave the quorum shrinks, but the run pauses rather than go below the rule") {
  scene s(5, median_and({}));
  s.start().from(4, leave{});
  for (int rank = 0; rank < 3; ++rank)
    s.push_from(rank, 1, 0);
  CHECK(s.seen->updates.size() == 1);
  s.from(3, leave{});
  s.push_from(0, 2, 1);
  s.push_from(1, 2, 1);
  s.from(2, leave{});
  CHECK(s.seen->updates.size() == 1);
  require_mention(s.seen->take_events(), "left worker-2, paused server-0");
}

TEST_CASE("a liar that takes its seat and leaves does not shrink that round's quorum") {
  scene s(6, median_and({}));
  s.start().push_from(5, 1, 0);
  s.from(5, leave{});
  for (int rank = 0; rank < 3; ++rank)
    s.push_from(rank, 1, 0);
  CHECK(s.seen->updates.empty());
  s.push_from(3, 1, 0);
  CHECK(s.seen->updates.size() == 1);
}

TEST_CASE("at its deadline a round goes on without a silent worker, if the rule allows") {
  scene s(4, median_and({"aggregation.quorum=4", "aggregation.deadline=2500ms"}));
  s.start();
  for (int rank = 0; rank < 3; ++rank)
    s.push_from(rank, 1, 0);
  s.pass(2499ms);
  CHECK(s.seen->updates.empty());
  s.pass(1ms);
  CHECK(s.seen->updates.size() == 1);
  s.push_from(0, 2, 1);
  s.push_from(1, 2, 1);
  s.pass(5s, {0, 1, 2, 3});
  CHECK(s.seen->updates.size() == 1);
  s.push_from(2, 2, 1);
  CHECK(s.seen->updates.size() == 2);
  CHECK(s.interrupt().records.at(3).suspected.score() == 1);
}

TEST_CASE("more silent workers than may lie end the run, even if they keep coming and going") {
  scene s(4, median_and({"network.join_timeout=20s"}));
  s.start().push_from(0, 1, 0);
  s.push_from(1, 1, 0);
  for (int second = 0; second < 32; ++second) {
    for (const int liar : {2, 3}) {
      s.from(liar, leave{});
      ++s.incarnations[liar];
    }
    s.pass(1s, {0, 1, 2, 3});
  }
  require_mention(s.interrupt().end.reason, "step 1 has waited 30s for worker-2 and worker-3");
}

TEST_CASE("a liar cannot prevent the start by staying away") {
  scene s(4, median_and({"network.join_timeout=20s"}));
  s.pass(19s, {0, 1, 2});
  CHECK(s.said().empty());
  s.pass(2s, {0, 1, 2});
  CHECK(s.said() == "w0 model 1 v0, w1 model 1 v0, w2 model 1 v0");
}

TEST_CASE("a liar cannot depose the primary") {
  scene s(4, median_and({"node.0.servers=2"}));
  s.start().pass(12s, {0, 1, 2, 3});
  const auto epoch_after_word_of = [&](int rank) {
    s.local(heartbeat{{.from = member::worker(rank), .incarnation = 1, .epoch = 1}});
    s.pass(2s, {0, 1, 2, 3});
    return head_of(s.seen->sent.back()).epoch;
  };
  CHECK(epoch_after_word_of(0) == 0);
  CHECK(epoch_after_word_of(1) == 1);
}

TEST_CASE("empty buffers of the wrong type do no harm") {
  pipeline server(settings(1).training, {tensor_of({0})});
  server.judge({.head = {.from = member::worker(0)},
                .seq = 1,
                .gradient = tensor_of({1}),
                .buffers = {.reals = tensor::uninitialized(0, {}, dtype::int64)}},
               1);
  CHECK(server.advance(1));
}

TEST_CASE("a liar cannot flood the log") {
  scene s(4, median_and({}));
  s.start();
  for (int restart = 0; restart < 100; ++restart) {
    ++s.incarnations[0];
    s.from(0, heartbeat{});
  }
  CHECK(s.seen->events.size() < 5);
}

TEST_CASE("a rule that trusts one worker waits for it") {
  scene s(4, median_and({"aggregation.rule=monna", "aggregation.pivot=1"}));
  s.start().push_from(0, 1, 0, {100, 100});
  s.push_from(2, 1, 0, {1, 2});
  s.push_from(3, 1, 0, {1, 2});
  CHECK(s.seen->updates.empty());
  s.push_from(1, 1, 0, {1, 2});
  CHECK(theta_of(s) == floats{9, 18});
}

TEST_CASE("without rounds, a buffer takes one gradient from each worker, stale ones too") {
  scene s(4, median_and({"protocol.kind=async"}));
  s.start().push_from(0, 1, 0);
  s.push_from(0, 2, 0);
  CHECK(s.said() == "w0 accepted 1, w0 duplicate 2");
  s.push_from(1, 1, 0);
  CHECK(s.seen->updates.empty());
  s.said();
  s.push_from(2, 1, 0);
  CHECK(s.said() == "w0 model 3 v1, w1 model 2 v1, w2 model 2 v1, w2 accepted 1");
  s.push_from(3, 1, 0);
  CHECK(s.said() == "w3 accepted 1");
}

TEST_CASE("a false version scales only the liar's own row") {
  const auto trained = [](bool lies) {
    scene s(4, median_and({"protocol.kind=async"}));
    s.start();
    for (int64_t step = 0; step < 6; ++step) {
      s.push_from(0, step + 1, lies ? 0 : step, {1000, -1000});
      s.push_from(1, step + 1, step, {1, 2});
      s.push_from(2, step + 1, step, {3, 4});
    }
    return theta_of(s);
  };
  CHECK(trained(true) == floats{-8, 8});
  CHECK(trained(false) == floats{-8, 8});
}

TEST_CASE("a checkpoint keeps the rule's centre, the seats and the suspicion") {
  const auto given =
      settings(4, median_and({"aggregation.rule=centered_clipping", "aggregation.tau=0.1"}));
  pipeline unbroken(given.training, {tensor_of({0, 0})});
  pipeline resumed(given.training, {tensor_of({0, 0})});
  for (int64_t seq = 1; seq < 5; ++seq) {
    for (int rank = 0; rank < 3; ++rank) {
      for (auto* server : {&unbroken, &resumed}) {
        const float value = seq == 2 && rank == 0 ? not_a_number : static_cast<float>(rank * rank);
        server->judge({.head = {.from = member::worker(rank)},
                       .seq = seq,
                       .version = seq - 1,
                       .gradient = tensor_of({value, 1})},
                      4);
        server->advance(4);
      }
      resumed.restore(resumed.save());
    }
  }
  CHECK(resumed.version() == 4);
  CHECK(values_of(resumed.model().parameters) == values_of(unbroken.model().parameters));
  CHECK(resumed.records().at(2).suspected.score() == unbroken.records().at(2).suspected.score());
  CHECK(resumed.records().at(2).suspected.score() > 0.1);
}

} // namespace starling::test::defence_tests
