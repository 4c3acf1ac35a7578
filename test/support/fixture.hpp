#pragma once

#include <functional>
#include <vector>

#include <caf/send.hpp>

#include <starling/actors/algorithms/mixing/settings.hpp>
#include <starling/actors/protocol/communicator.hpp>
#include <starling/actors/server/pipeline.hpp>
#include <starling/actors/shell/actor.hpp>
#include <starling/actors/shell/virtual_system.hpp>

namespace starling::test {

using floats = std::vector<float>;

inline tensor tensor_of(const floats& values) {
  return tensor::of(values);
}

inline tensor bytes_of(const std::vector<uint8_t>& bytes) {
  auto result = tensor::uninitialized(bytes.size(), {}, dtype::uint8);
  std::ranges::copy(bytes, result.mutable_data<uint8_t>());
  return result;
}

inline floats values_of(const tensor& values) {
  const auto host = values.to({});
  return {host.values().begin(), host.values().end()};
}

inline buffer_set buffers_of(float real, int64_t integer) {
  auto integers = tensor::uninitialized(1, {}, dtype::int64);
  *integers.mutable_data<int64_t>() = integer;
  return {.reals = tensor_of({real}), .integers = integers};
}

/// The settings that a cluster file gives, with `--set` assignments. The protocol is `async`,
/// unless they say otherwise.
struct settings {
  config::cluster cluster;
  training_settings training;
  std::shared_ptr<const gossip::settings> gossip;

  explicit settings(int workers, const std::vector<std::string>& assignments = {});
};

class test_system : public virtual_system {
public:
  test_system() = default;
  test_system(const test_system&) = delete;
  test_system& operator=(const test_system&) = delete;

  ~test_system() {
    for (const auto& actor : actors_)
      caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  }

  /// Spawns a member's actor, and gives it its first tick. It is killed with this object.
  template <class Surroundings>
  caf::actor_addr start(const identity& own, std::unique_ptr<state_machine> machine,
                        const std::shared_ptr<Surroundings>& around,
                        std::shared_ptr<trainer> computer = nullptr) {
    actors_.push_back(spawn_member(get(), {own.self, own.timing.tick, std::move(machine), around,
                                           computer ? std::move(computer) : around, around}));
    caf::anon_send(actors_.back(), tick{});
    return actors_.back().address();
  }

private:
  std::vector<caf::actor> actors_;
};

/// Stands in for everything around an actor, and remembers what it was told.
struct recorder : link, observer, trainer {
  std::vector<packet> sent;
  std::vector<event> events;
  std::vector<update_record> updates;
  std::vector<merged_model> surveys;
  std::vector<metrics_record> notes;
  std::vector<assignment> assignments;
  std::optional<run_result> result;
  std::map<int, ending> worker_endings;
  weights snapshot;
  std::optional<saved_state> checkpoint;

  void carry(packet message) override { sent.push_back(std::move(message)); }
  void assign(assignment work) override { assignments.push_back(std::move(work)); }
  void happened(event news) override { events.push_back(std::move(news)); }
  void concluded(run_result last) override { result = std::move(last); }
  void worker_ended(member worker, ending end) override { worker_endings[worker.rank] = end; }

  void models_merged(merged_model next, duration /*ago*/) override {
    surveys.push_back(std::move(next));
  }
  void metrics_logged(member /*who*/, metrics_record content) override {
    notes.push_back(std::move(content));
  }
  void judged(const push_record& /*record*/) override {}
  void stamp(int /*server*/, saved_state& /*state*/) override {}
  bool copied(int /*server*/, const saved_state& /*state*/) override { return false; }
  void checkpointed(member /*who*/, saved_state state) override { checkpoint = std::move(state); }

  bool stepped(const update_record& update, const weights& model) override {
    updates.push_back(update);
    snapshot = model;
    return false;
  }

  /// Removes and returns the messages of a type that were sent so far.
  template <class Message>
  std::vector<Message> take() {
    std::vector<Message> found;
    std::erase_if(sent, [&](const packet& message) {
      if (const auto* typed = std::get_if<Message>(&message))
        found.push_back(*typed);
      return std::holds_alternative<Message>(message);
    });
    return found;
  }

  /// Such as "joined worker-0, started server-0".
  std::string take_events();
};

} // namespace starling::test
