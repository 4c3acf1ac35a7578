#include <semaphore>

#include <starling/runtime/actor_system.hpp>
#include <starling/runtime/wire/endpoint.hpp>
#include <starling/runtime/wire/sockets.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {
namespace {

wire::endpoint_settings settings_for(member self, member other, const tensor& payload) {
  return {.self = {.node = to_string(self)},
          .peers = {{.name = to_string(other),
                     .members = {other},
                     .tensor_bytes_max = payload.size_bytes()}},
          .beat = pace::of({}),
          .is_local = [self](member who) { return who == self; },
          .dial_outcome = [](const std::string&, const wire::dial_status&) {}};
}

} // namespace

timing time_wire(const options& given) {
  const auto server = member::server(0);
  const auto worker = member::worker(0);
  const auto payload = tensor::zeros(static_cast<size_t>(given.parameters));
  // An actor system each gives the two ends their own I/O threads, as two processes would have.
  own_actor_system near_system;
  own_actor_system far_system;
  std::binary_semaphore returned(0);
  std::optional<wire::endpoint> far;

  auto far_settings = settings_for(server, worker, payload);
  far_settings.listeners = wire::listen_on({.host = "127.0.0.1"});
  far_settings.deliver = [&](const packet& message) {
    if (const auto* arrived = std::get_if<push>(&message))
      far.value().carry(model{.head = {server, worker}, .values = {arrived->gradient}});
  };
  auto near_settings = settings_for(worker, server, payload);
  near_settings.peers[0].dial_at = {"127.0.0.1", wire::port_of(far_settings.listeners[0])};
  near_settings.deliver = [&](const packet& message) {
    if (std::holds_alternative<model>(message))
      returned.release();
  };
  far.emplace(far_system.get(), std::move(far_settings)).open();
  wire::endpoint near(near_system.get(), std::move(near_settings));
  near.open();

  const auto round_trip = [&] {
    near.carry(push{.head = {worker, server}, .gradient = payload});
    if (!returned.try_acquire_for(std::chrono::minutes(1)))
      throw std::runtime_error("the wire did not answer on loopback within a minute");
  };
  return race({{.name = "the wire, there and back", .work = round_trip}}).front();
}

} // namespace starling::bench
