#pragma once

#include <starling/actors/peer/peer.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test {

inline settings peer_settings(int peers, std::vector<std::string> assignments) {
  assignments.insert(assignments.begin(),
                     "node.0={name='all', peers=" + std::to_string(peers) + "}");
  return settings(1, assignments);
}

/// Real peers, with a function for their trainers and a link that may lose, repeat and reorder.
class peer_scene {
public:
  using gradient_function = std::function<tensor(int rank, const assignment& work)>;

  /// All that one incarnation of a peer has done, as seen from outside.
  struct life : recorder {
    life(peer_scene& around, int own_rank) : scene(around), rank(own_rank) {}

    void carry(packet message) override {
      if (std::holds_alternative<peer_values>(message) ||
          std::holds_alternative<transfer_status>(message))
        sent.push_back(message);
      scene.carry(message);
    }

    void assign(assignment work) override {
      gradients.push_back(scene.gradient_(rank, work));
      assignments.push_back(work);
      const auto took = std::chrono::microseconds(5000 + scene.draws_.below(10'000));
      scene.system.after(
          took, [to = actor, result = contribution{gradients.back(), {}, 1, 0, work.id, took}] {
            caf::anon_send(caf::actor_cast<member_actor>(to), result);
          });
    }

    peer_scene& scene;
    int rank;
    uint64_t incarnation = 0;
    caf::actor_addr actor;
    std::vector<tensor> gradients;
  };

  peer_scene(settings given, const std::vector<floats>& starts, gradient_function gradient,
             uint64_t seed = 0)
      : given_(std::move(given)),
        gradient_(std::move(gradient)),
        draws_(seed, "peer scene"),
        current(starts.size()) {
    for (int rank = 0; rank < std::ssize(starts); ++rank)
      start(rank, starts[rank]);
  }

  void start(int rank, const floats& values) {
    const auto next = current.at(rank) = lives.emplace_back(std::make_shared<life>(*this, rank));
    next->incarnation = lives.size();
    const identity own{member::peer(rank), next->incarnation,
                       liveness_timing::of(given_.cluster.network)};
    next->actor = system.start(own,
                               make_peer({.own = own,
                                          .host = next,
                                          .gossip = given_.gossip,
                                          .training = given_.training,
                                          .filter = given_.cluster.worker,
                                          .start = {tensor_of(values)},
                                          .eval_every = given_.training.steps}),
                               next);
  }

  void kill(int rank) {
    caf::anon_send_exit(std::exchange(current.at(rank), nullptr)->actor, caf::exit_reason::kill);
  }

  template <class Message>
  void tell(int rank, const Message& order) {
    caf::anon_send(caf::actor_cast<member_actor>(current.at(rank)->actor), order);
    system.settle();
  }

  /// Runs until all who live have ended, and returns the reports that the collector had.
  std::map<int, peer_report> finish() {
    const auto has_ended = [](const auto& next) { return !next || next->result; };
    while (!std::ranges::all_of(current, has_ended) && system.step(std::chrono::minutes(10))) {
    }
    std::map<int, peer_report> most;
    for (const auto& next : current)
      if (next && !next->result.value().is_spare && next->result.value().peers.size() > most.size())
        most = next->result.value().peers;
    return most;
  }

private:
  void carry(const packet& message) {
    for (int copies = draws_.uniform() < trouble ? 2 : 1; copies > 0; --copies) {
      if (draws_.uniform() < trouble)
        continue;
      const int late = trouble > 0 ? draws_.below(1 + draws_.below(8000)) : 0;
      system.after(std::chrono::microseconds(500 + late), [this, message] {
        if (const auto& to = current.at(head_of(message).to.rank))
          deliver(to->actor, message);
      });
    }
  }

  settings given_;
  gradient_function gradient_;
  random_stream draws_;

public:
  double trouble = 0; ///< The share of messages that are lost, and the share that are repeated.
  std::vector<std::shared_ptr<life>> lives;
  std::vector<std::shared_ptr<life>> current; ///< By rank. Null while it is dead.
  test_system system;
};

} // namespace starling::test
