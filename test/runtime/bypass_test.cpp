#include <fstream>
#include <numeric>
#include <thread>

#include <netinet/in.h>
#include <sys/socket.h>

#include <starling/kernels/random.hpp>
#include <starling/runtime/transport/bypass/path.hpp>
#include <starling/runtime/transport/bypass/shared_rings.hpp>
#include <starling/runtime/transport/bypass/stripes.hpp>
#include <starling/test/support/messages.hpp>
#include <starling/test/support/scratch_folder.hpp>
#include <starling/test/support/test_node.hpp>

namespace starling::test::endpoint_tests {
namespace {

tensor counting(size_t size, float first) {
  auto values = tensor::uninitialized(size);
  std::iota(values.mutable_data(), values.mutable_data() + size, first);
  return values;
}

/// This process's connected sockets of which one end has that port.
std::vector<int> sockets_at(uint16_t port) {
  std::vector<int> found;
  for (int number = 0; number < 1024; ++number)
    if (const auto way = wire::path::of(number);
        way.other_port != 0 && (way.own_port == htons(port) || way.other_port == htons(port)))
      found.push_back(number);
  return found;
}

int shared_mappings() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:starling-") != std::string::npos ? 1 : 0;
  return count;
}

/// A hub and an edge, between which enough has travelled for a bypass.
struct busy_pair {
  busy_pair(bool shares_memory, bool has_tls, bool is_upload = true)
      : hub(role::server, free_address(), "1", 1, settings_of("hub", shares_memory, has_tls)),
        edge(role::worker, hub.address, "1", 1, settings_of("edge", shares_memory, has_tls)) {
    const auto is_set_up = [&] {
      return shares_memory
                 ? shared_mappings() == 2
                 : sockets_at(hub.address.port).size() == 2 + 2 * wire::stripes::count_max;
    };
    for (int count = 0; !is_set_up(); ++count) {
      REQUIRE(count < 1000);
      pass(is_upload, 2'000'000);
    }
    for (int count = 0; count < 4; ++count)
      pass(count % 2 == 0, 2'000'000);
  }

  std::function<void(wire::endpoint_settings&)> settings_of(const std::string& name,
                                                            bool shares_memory, bool has_tls) {
    return [=, this](wire::endpoint_settings& settings) {
      settings.near = shares_memory ? wire::local_way::memory : wire::local_way::stripes;
      if (has_tls)
        certified(keys.path, name)(settings);
    };
  }

  void pass(bool is_upload, size_t size) {
    const push sent{.head = is_upload ? up : down, .gradient = counting(size, ++serial)};
    (is_upload ? edge : hub).endpoint->carry(sent);
    REQUIRE(
        have_same_bits(std::get<push>((is_upload ? hub : edge).take()).gradient, sent.gradient));
  }

  scratch_folder keys;
  test_node hub;
  test_node edge;
  float serial = 0;
};

} // namespace

TEST_CASE("a busy connection moves to a bypass, and tensors of every size arrive whole") {
  const bool shares_memory = GENERATE(true, false);
  busy_pair both(shares_memory, GENERATE(true, false), GENERATE(true, false));
  for (const size_t size : {0, 1, 16'383, 16'384, 65'537, 524'288, 3'000'001})
    for (const bool is_upload : {true, false})
      both.pass(is_upload, size);
  const auto sockets = sockets_at(both.hub.address.port);
  CHECK(shared_mappings() == (shares_memory ? 2 : 0));
  CHECK(sockets.size() == (shares_memory ? 2 : 2 + 2 * wire::stripes::count_max));
}

TEST_CASE("a farewell leaves by a bypass before it closes") {
  busy_pair both(GENERATE(true, false), false);
  both.edge.endpoint->carry(push{.head = up, .gradient = tensor::zeros(20'000'000)});
  both.edge.endpoint->carry(leave{.head = up, .reason = "bye"});
  both.edge.endpoint->close();
  auto last = both.hub.take();
  if (std::holds_alternative<push>(last))
    last = both.hub.take();
  CHECK(std::get<leave>(last).reason == "bye");
}

TEST_CASE("a transfer goes on whole after any socket of a bypass has broken") {
  busy_pair both(GENERATE(true, false), GENERATE(true, false));
  for (size_t turn = 0; turn < 4; ++turn) {
    const auto values = counting(10'000'000, static_cast<float>(turn));
    const auto sockets = sockets_at(both.hub.address.port);
    both.edge.endpoint->carry(push{.head = up, .gradient = values});
    std::this_thread::sleep_for(turn * 2ms);
    shutdown(sockets.at(5 * turn % sockets.size()), SHUT_RDWR);
    auto arrived = both.hub.take();
    while (!std::holds_alternative<push>(arrived))
      arrived = both.hub.take();
    CHECK(have_same_bits(std::get<push>(arrived).gradient, values));
  }
}

TEST_CASE("shared rings pass on any bytes in order, and ring whenever the other end must act") {
  random_stream draws(GENERATE(1, 2, 3), "rings");
  const auto below = [&](size_t limit) { return static_cast<size_t>(draws.bits() % limit); };
  bool is_reader_called = false;
  bool is_writer_called = true;
  wire::bypass_offer offer{};
  const auto writer = wire::shared_rings::make(offer, [&] { is_reader_called = true; });
  const auto reader = wire::shared_rings::open(offer, [&] { is_writer_called = true; });
  const auto values = counting(8'000'000, 0);
  std::span unsent(values.data<char>(), values.size_bytes());
  auto copy = tensor::zeros(values.size());
  for (std::span room(copy.mutable_data<char>(), copy.size_bytes()); !room.empty();) {
    REQUIRE((is_reader_called || is_writer_called));
    if (below(2) == 0 && std::exchange(is_writer_called, false)) {
      for (writer->begin_turn(); writer->has_room() && !unsent.empty();) {
        const auto head = wire::take(unsent, below(100));
        writer->write(head, wire::take(unsent, below(below(8) == 0 ? 4'000'000 : 300'000)));
      }
    } else if (std::exchange(is_reader_called, false)) {
      reader->begin_turn();
      while (const size_t count =
                 reader->read(room.first(std::min(room.size(), 1 + below(99'999)))))
        wire::take(room, count);
    }
  }
  CHECK(have_same_bits(copy, values));
}

TEST_CASE("an offer opens only the memory that has its ticket for a name") {
  wire::bypass_offer offer{.ticket = {1}};
  const auto made = wire::shared_rings::make(offer, {});
  auto other = offer;
  other.descriptor = 0;
  CHECK(wire::shared_rings::open(other, {}) == nullptr);
  other = offer;
  other.ticket = {2};
  CHECK(wire::shared_rings::open(other, {}) == nullptr);
  CHECK(wire::shared_rings::open(offer, {}) != nullptr);
}

TEST_CASE("a stripe with another node's certificate is refused") {
  const scratch_folder keys;
  const std::string name = GENERATE("edge", "other");
  wire::endpoint_settings hub;
  wire::endpoint_settings edge;
  certified(keys.path, "hub")(hub);
  certified(keys.path, name)(edge);
  inbox<int> calls;
  const auto wake = [&] { calls.put(0); };
  wire::stripes dialled({.count = 1, .tls = hub.tls, .identity = "edge", .wake = [] {}});
  wire::stripes caller(
      {.count = 1, .has_dialled = true, .tls = edge.tls, .identity = "hub", .wake = wake});
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  dialled.add(file_descriptor(ends[0]));
  caller.add(file_descriptor(ends[1]));
  calls.take();
  CHECK(caller.is_ready() == (name == "edge"));
  CHECK(caller.has_ended() == (name != "edge"));
}

TEST_CASE("stripes that nobody reads take only so much") {
  inbox<int> calls;
  wire::stripes reader({.count = 1, .wake = [&] { calls.put(0); }});
  wire::stripes writer({.count = 1, .has_dialled = true, .wake = [] {}});
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  reader.add(file_descriptor(ends[0]));
  writer.add(file_descriptor(ends[1]));
  writer.write(std::string_view("a"), {});
  calls.take();
  CHECK(reader.begin_turn());
  writer.write(std::string_view("b"), {});
  calls.take();
  CHECK_FALSE(reader.begin_turn());
  std::array<char, 2> room{};
  CHECK(reader.read(room) == 1);
  CHECK(reader.begin_turn());
}

TEST_CASE("stripes are for long links that are fast, and for TLS that fills a core") {
  const auto needs = [](auto round_trip, double megabits, bool has_tls, int cores) {
    return wire::path{.round_trip = round_trip,
                      .bytes_per_second = static_cast<uint64_t>(megabits * 1e6 / 8)}
        .needs_stripes(has_tls, cores);
  };
  CHECK(needs(100ms, 300, false, 2));
  CHECK_FALSE(needs(100ms, 10, true, 16));
  CHECK_FALSE(needs(1ms, 9000, false, 16));
  CHECK(needs(1ms, 5000, true, 16));
  CHECK_FALSE(needs(1ms, 5000, true, 2));
}

} // namespace starling::test::endpoint_tests
