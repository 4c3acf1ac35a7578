#pragma once

#include <utility>

#include <starling/actors/server/server.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/driven.hpp>

namespace starling::test {

inline constexpr uint64_t server_incarnation = 99;

/// A real server. The test plays its workers.
struct server_scene : driven {
  server_scene(int workers, std::vector<std::string> assignments,
               std::optional<saved_state> resume_from = {})
      : incarnations(workers, 1) {
    assignments.insert(assignments.begin(), "optimizer.lr=1");
    const settings given(workers, assignments);
    const identity own{member::server(0), server_incarnation,
                       liveness_timing::of(given.cluster.network)};
    driven::start(own, make_server({.own = own,
                                    .host = seen,
                                    .training = given.training,
                                    .start = {tensor_of({10, 20})},
                                    .min_workers = given.cluster.protocol.min_workers,
                                    .resume_from = std::move(resume_from),
                                    .servers = given.cluster.servers(),
                                    .replication = given.cluster.replication}));
  }

  void from(int rank, packet message) {
    hear(member::worker(rank), incarnations.at(rank), std::move(message));
  }

  server_scene& start() {
    for (int rank = 0; rank < std::ssize(incarnations); ++rank)
      from(rank, heartbeat{});
    seen->sent.clear();
    seen->events.clear();
    return *this;
  }

  void push_from(int rank, int64_t seq, int64_t version, const floats& gradient = {1, 2}) {
    from(rank,
         push{.seq = seq, .version = version, .gradient = tensor_of(gradient), .examples = 5});
  }

  using driven::pass;
  void pass(std::chrono::seconds time, const std::vector<int>& alive) {
    for (; time > std::chrono::seconds(0); --time) {
      for (const int rank : alive)
        from(rank, heartbeat{});
      driven::pass(std::chrono::seconds(1));
    }
  }

  /// What was sent since the last call, heartbeats aside.
  std::string said() const {
    std::string text;
    for (const auto& message : std::exchange(seen->sent, {})) {
      std::string what;
      if (const auto* down = std::get_if<model>(&message))
        what = "model " + std::to_string(down->seq) + " v" + std::to_string(down->version);
      if (const auto* answer = std::get_if<verdict>(&message))
        what = std::string(name_of(answer->result)) + " " + std::to_string(answer->seq);
      if (const auto* end = std::get_if<stop>(&message))
        what = "stop " + std::string(name_of(end->status));
      if (!what.empty())
        text +=
            (text.empty() ? "w" : ", w") + std::to_string(head_of(message).to.rank) + " " + what;
    }
    return text;
  }

  run_result result() const {
    REQUIRE(seen->result);
    return seen->result.value_or(run_result{});
  }

  run_result interrupt() {
    local(halt{{.status = run_status::interrupted}});
    driven::pass(std::chrono::seconds(1));
    return result();
  }

  std::vector<uint64_t> incarnations;
};

} // namespace starling::test
