#pragma once

#include <condition_variable>
#include <deque>

#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/transport/routes/endpoint.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/test/support/catch.hpp>

// Two endpoints with real sockets.

namespace starling::test::endpoint_tests {

using namespace std::chrono_literals;

constexpr envelope up{member::worker(0), member::server(0)};
constexpr envelope down{member::server(0), member::worker(0)};

/// What the I/O thread hands over, for the test to wait on.
template <class T>
class inbox {
public:
  void put(T item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
    arrived_.notify_all();
  }

  T take() {
    std::unique_lock lock(mutex_);
    REQUIRE(arrived_.wait_for(lock, 30s, [&] { return !items_.empty(); }));
    auto item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<T> items_;
};

/// A node with no actors: the hub, which listens, or the edge, which dials it.
struct test_node {
  test_node(
      role kind, config::address at, const std::string& seed = "1", uint64_t instance = 1,
      const std::function<void(wire::endpoint_settings&)>& adjust = [](auto&) {})
      : address(std::move(at)) {
    const bool is_hub = kind == role::server;
    wire::endpoint_settings settings{
        .self = {.node = is_hub ? "hub" : "edge",
                 .instance = instance,
                 .facts = {{"run.seed", seed}}},
        .remotes = {is_hub ? wire::remote_node{"edge", {up.from}, {}, 100'000'000}
                           : wire::remote_node{"hub", {down.from}, address, 100'000'000}},
        .timing = liveness_timing::of({.timeout = 2s}),
        .is_local = [kind](member who) { return who == member{kind, 0}; },
        .deliver = [this](packet message) { messages.put(std::move(message)); },
        .dial_outcome =
            [this](const std::string& /*node*/, wire::dial_status status) {
              (status.is_refused ? refusals : dials).put(std::move(status.failure));
            }};
    if (is_hub) {
      settings.listeners = wire::listen_on(address);
      address.port = wire::port_of(settings.listeners[0]);
    }
    adjust(settings);
    endpoint = std::make_unique<wire::endpoint>(system.get(), std::move(settings));
    endpoint->open();
  }

  void wait_until_connected() {
    while (!dials.take().empty()) {
    }
  }

  /// The next message that is not just a sign of life.
  packet take() {
    auto message = messages.take();
    return type_of(message).is_liveness ? take() : message;
  }

  config::address address;
  inbox<packet> messages;
  inbox<std::string> refusals;
  inbox<std::string> dials;
  own_actor_system system;
  std::unique_ptr<wire::endpoint> endpoint;
};

inline config::address free_address(const std::string& host = "127.0.0.1") {
  return {host, wire::port_of(wire::listen_on({host})[0])};
}

/// Gives a node the certificate of that name, from an authority in the folder.
inline auto certified(const std::filesystem::path& folder, const std::string& name, int days = 1) {
  const auto authority = wire::credential_files::in(folder, "ca");
  const auto own = wire::credential_files::in(folder, name + std::to_string(days));
  if (!exists(authority.certificate))
    wire::make_authority(authority);
  wire::issue_certificate(authority, own, name, days);
  return [tls = std::make_shared<wire::tls_context>(authority.certificate, own)](
             wire::endpoint_settings& settings) { settings.tls = tls; };
}

} // namespace starling::test::endpoint_tests
