#include <thread>

#include <poll.h>
#include <sys/socket.h>

#include <caf/io/middleman.hpp>
#include <caf/io/scribe.hpp>

#include <starling/kernels/memory_pool.hpp>
#include <starling/runtime/node/hosting/actor_system.hpp>
#include <starling/runtime/transport/routes/endpoint.hpp>
#include <starling/runtime/transport/sockets/scribe_stream.hpp>
#include <starling/runtime/transport/sockets/sockets.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/messages.hpp>
#include <starling/test/support/scratch_folder.hpp>
#include <starling/test/support/test_node.hpp>

namespace starling::test::endpoint_tests {
namespace {

bool is_closed_by_other_end(const file_descriptor& socket) {
  pollfd wait{.fd = socket.get(), .events = POLLIN};
  char byte = 0;
  return poll(&wait, 1, 30'000) == 1 && recv(socket.get(), &byte, 1, 0) <= 0;
}

} // namespace

TEST_CASE("nodes exchange tensors over IPv4, IPv6 and host names, the dialler starting first") {
  const std::string host = GENERATE("127.0.0.1", "::1", "localhost");
  if (host == "::1" && !std::filesystem::exists("/proc/net/if_inet6")) {
    WARN("this machine has no IPv6");
    return;
  }
  test_node edge(role::worker, free_address(host));
  const push sent{.head = up, .gradient = tensor::of(std::vector(3'000'001, 0.5F))};
  edge.endpoint->carry(sent);
  require_mention(edge.dials.take(), "Connection refused");
  test_node hub(role::server, edge.address);
  CHECK((encoded(hub.take()) == encoded(sent)));
  hub.endpoint->carry(verdict{.head = down, .seq = 4});
  CHECK(std::get<verdict>(edge.take()).seq == 4);
}

TEST_CASE("a tensor leaves its GPU once, however often it is sent", "[cuda]") {
  if (!has_gpu())
    return;
  test_node hub(role::server, free_address());
  test_node edge(role::worker, hub.address);
  auto values = tensor::of(std::vector{0.5F}).to({.gpu = 0});
  for (const int64_t seq : {1, 2}) {
    edge.endpoint->carry(push{.head = up, .seq = seq, .gradient = values});
    CHECK(std::get<push>(hub.take()).gradient.values()[0] == 0.5F);
    // Nothing else writes to a sent tensor. Here it would show a second copy.
    kernels::cuda::clear(values.mutable_data(), values.size_bytes(), values.where());
  }
}

TEST_CASE("a node dials again when the other comes back") {
  auto hub = std::make_unique<test_node>(role::server, free_address());
  test_node edge(role::worker, hub->address);
  edge.wait_until_connected();
  hub.reset();
  require_mention(edge.dials.take(), "hung up");
  edge.endpoint->carry(pull{.head = up, .held = 2});
  hub = std::make_unique<test_node>(role::server, edge.address, "1", 2);
  CHECK(std::get<pull>(hub->take()).held == 2);
}

TEST_CASE("a farewell leaves before the connection closes, ahead of a tensor") {
  test_node hub(role::server, free_address());
  test_node edge(role::worker, hub.address);
  edge.wait_until_connected();
  edge.endpoint->carry(push{.head = up, .gradient = tensor::zeros(20'000'000)});
  edge.endpoint->carry(leave{.head = up, .reason = "bye"});
  edge.endpoint->close();
  auto last = hub.take();
  if (std::holds_alternative<push>(last)) // The sender was quick enough to finish it.
    last = hub.take();
  CHECK(std::get<leave>(last).reason == "bye");
}

TEST_CASE("an endpoint that has gone lets go of what it was given too late") {
  if (!kernels::reuses_memory) {
    WARN("only the pool shows that memory has come back");
    return;
  }
  constexpr size_t size = 234'567;
  test_node hub(role::server, free_address());
  hub.endpoint->close();
  auto gradient = tensor::zeros(size);
  const float* memory = gradient.data();
  hub.endpoint->carry(push{.head = down, .gradient = std::move(gradient)});
  hub.endpoint.reset();
  std::vector<tensor> others; // They are held, or the pool would offer the same one each time.
  while (others.emplace_back(tensor::uninitialized(size)).data() != memory) {
    REQUIRE(others.size() < 300);
    std::this_thread::sleep_for(100ms);
  }
}

TEST_CASE("a node with other settings, or a second one of a name, is refused with the reason") {
  const test_node hub(role::server, free_address());
  require_mention(test_node(role::worker, hub.address, "2").refusals.take(),
                  "run.seed is 1 on hub but 2 on edge");
  test_node edge(role::worker, hub.address);
  edge.wait_until_connected();
  require_mention(test_node(role::worker, hub.address, "1", 2).refusals.take(), "running already");
}

TEST_CASE(
    "a caller that is postponed dials again, and finds the next endpoint on the same socket") {
  auto listener = std::move(wire::listen_on({"127.0.0.1"}).front());
  test_node edge(role::worker, {"127.0.0.1", wire::port_of(listener)});
  edge.endpoint->carry(pull{.head = up, .held = 2});
  inbox<std::string> callers;
  {
    const test_node first(
        role::server, free_address(), "1", 1, [&](wire::endpoint_settings& settings) {
          settings.listeners[0] = file_descriptor(dup(listener.get()));
          settings.shares_listeners = true;
          settings.admit = [&](const wire::hello& /*ours*/, const wire::hello& theirs,
                               const auto& /*certified*/) {
            callers.put(theirs.node);
            return wire::admission{.is_postponed = true};
          };
        });
    CHECK(callers.take() == "edge");
    CHECK(callers.take() == "edge");
  }
  test_node second(role::server, free_address(), "1", 2, [&](wire::endpoint_settings& settings) {
    settings.listeners[0] = std::move(listener);
  });
  CHECK(std::get<pull>(second.take()).held == 2);
}

TEST_CASE("a node that speaks for another's actor loses its connection") {
  test_node hub(role::server, free_address());
  test_node edge(role::worker, hub.address);
  edge.wait_until_connected();
  edge.endpoint->carry(pull{.head = {member::worker(1), member::server(0)}, .held = 1});
  require_mention(edge.dials.take(), "hung up");
  edge.endpoint->carry(pull{.head = up, .held = 2});
  CHECK(std::get<pull>(hub.take()).held == 2);
}

TEST_CASE("under TLS, tensors of every size arrive whole, also with a group's certificate") {
  const scratch_folder keys;
  test_node hub(role::server, free_address(), "1", 1, [&](wire::endpoint_settings& settings) {
    certified(keys.path, "hub")(settings);
    settings.remotes[0].group = "edges";
  });
  test_node edge(role::worker, hub.address, "1", 1,
                 certified(keys.path, GENERATE("edge", "EDGE", "edges-*")));
  for (const size_t size : {0, 1, 1000, 4096, 65'536, 65'537, 3'000'001}) {
    auto values = tensor::uninitialized(size);
    std::iota(values.mutable_data(), values.mutable_data() + size, 0.0F);
    const push sent{.head = up, .gradient = values};
    edge.endpoint->carry(sent);
    CHECK((encoded(hub.take()) == encoded(sent)));
  }
}

TEST_CASE("under TLS, a certificate that is not right is refused, whichever end has it") {
  const scratch_folder keys;
  const auto refusal = [&](const auto& of_hub, const auto& of_edge) {
    const test_node hub(role::server, free_address(), "1", 1, of_hub);
    return test_node(role::worker, hub.address, "1", 1, of_edge).refusals.take();
  };
  const auto hub = certified(keys.path, "hub");
  const auto edge = certified(keys.path, "edge");
  const auto plain = [](wire::endpoint_settings& /*settings*/) {};
  require_mention(refusal(hub, certified(keys.path, "edge", -1)), "our certificate has expired");
  require_mention(refusal(certified(keys.path, "hub", -1), edge), "its certificate has expired");
  require_mention(refusal(hub, hub), "that of \"hub\", not of edge");
  require_mention(refusal(edge, edge), "that of \"edge\", not of hub");
  require_mention(refusal(hub, certified(keys.path, "edge-*")), "not of edge");
  require_mention(refusal(hub, plain), "only one end uses TLS");
  require_mention(refusal(plain, edge), "it does not use TLS");
  const scratch_folder other_keys;
  require_mention(refusal(hub, certified(other_keys.path, "edge")), "not from the authority");
}

TEST_CASE("messages that an actor does not keep up with are dropped, until it has") {
  inbox<std::shared_ptr<void>> tokens;
  test_node hub(role::server, free_address(), "1", 1, [&](wire::endpoint_settings& settings) {
    settings.remotes[0].tensor_bytes_max = 4'000'000;
    settings.send_token = [&](member /*to*/, std::shared_ptr<void> token) {
      tokens.put(std::move(token));
    };
  });
  test_node edge(role::worker, hub.address);
  const auto send = [&](int64_t seq) {
    edge.endpoint->carry(push{.head = up, .seq = seq, .gradient = tensor::zeros(1'000'000)});
  };
  for (int64_t seq = 1; seq <= 21; ++seq) { // 64 MiB, and four such pushes.
    send(seq);
    CHECK(std::get<push>(hub.take()).seq == seq);
  }
  send(22);
  // It loses its connection for this, which shows that the push before has been read.
  edge.wait_until_connected();
  edge.endpoint->carry(pull{.head = {member::worker(1), member::server(0)}});
  require_mention(edge.dials.take(), "hung up");
  tokens.take();
  send(23);
  CHECK(std::get<push>(hub.take()).seq == 23);
}

TEST_CASE("a caller that is no node is hung up on, whether it talks or not") {
  const test_node hub(role::server, free_address());
  const auto stranger = wire::dial(hub.address, 10s);
  const std::string words = GENERATE("", "GET / HTTP/1.1\r\n\r\n", "\xff\xff\xff\xff\x01");
  send(stranger.get(), words.data(), words.size(), MSG_NOSIGNAL);
  CHECK(is_closed_by_other_end(stranger));
}

TEST_CASE("a listener that never answers is given up and dialled again") {
  const auto mute = wire::listen_on({"127.0.0.1"});
  test_node edge(role::worker, {"127.0.0.1", wire::port_of(mute[0])});
  require_mention(edge.dials.take(), "does not answer");
  require_mention(edge.dials.take(), "does not answer");
}

TEST_CASE("the id of CAF's handle for a connection is its socket") {
  own_actor_system system;
  const auto listeners = wire::listen_on({"127.0.0.1"});
  auto socket = wire::dial({"127.0.0.1", wire::port_of(listeners[0])}, 10s, wire::trust::everyone);
  const int number = socket.get();
  const auto scribe = system.get().middleman().backend().new_scribe(socket.release());
  CHECK(wire::socket_of(scribe->hdl()) == number);
}

TEST_CASE("only loopback addresses count as loopback") {
  for (const char* host : {"127.0.0.1", "127.8.8.8", "::1", "localhost"})
    CHECK(wire::is_loopback({host, 1}));
  for (const char* host : {"0.0.0.0", "::", "0"})
    CHECK(!wire::is_loopback({host, 1}));
}

} // namespace starling::test::endpoint_tests
