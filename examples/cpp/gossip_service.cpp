// A CAF service that hosts one peer of gossip_service.toml, and answers its own clients meanwhile.

#include <iostream>

#include <caf/all.hpp>
#include <caf/io/middleman.hpp>

#include <starling/node.hpp>

namespace {

using namespace std::chrono_literals;

/// The service's own actor. It tells whoever asks how far training is.
caf::behavior status_desk(caf::stateful_actor<int64_t>* self, const starling::peer_handle& peer) {
  self->state = 0;
  self->send(peer, starling::subscribe{.listener = self, .every = 10});
  return {
      [self](caf::get_atom) { return self->state; },
      [self](const starling::model_update& update) { self->state = update.step; },
      [](const starling::run_event& news) { std::cerr << news.actor + " " + news.text + "\n"; },
      [](const starling::run_end& end) { std::cerr << "training has " + end.status + "\n"; },
  };
}

bool serve(caf::actor_system& system) {
  const auto node = starling::spawn_node(system, {.file = "gossip_service.toml"}, "service");
  const auto peer = node.peers().front();
  const auto desk = system.spawn(status_desk, peer);

  const caf::scoped_actor client(system);
  const auto give_up = [](const caf::error& why) { throw std::runtime_error(to_string(why)); };
  std::optional<starling::run_end> end;
  for (; !end; end = node.wait_for(100ms))
    client->request(desk, 10s, caf::get_atom::value)
        .receive([](int64_t step) { std::cout << "at step " << step << '\n'; }, give_up);

  client->request(peer, 10s, starling::get_snapshot{})
      .receive(
          [](const starling::model_snapshot& model) {
            std::cout << model.tensors.size() << " tensors after " << model.step << " steps\n";
          },
          give_up);
  return end->status == "finished";
}

} // namespace

int main() try {
  caf::actor_system_config config;
  config.load<caf::io::middleman>();
  caf::actor_system system(config);
  return serve(system) ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << "error: " << failure.what() << '\n';
  return 1;
}
