// Nodes inside an actor system of the test's own, in real time.

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <starling/node.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/scratch_folder.hpp>

namespace starling::test::node_tests {
namespace {

constexpr auto patience = std::chrono::minutes(4);

constexpr auto endless = R"(
  run.steps = 1_000_000_000
  model = {kind = "synthetic", parameters = 3}
  optimizer.lr = 1e-5
  node = [{name = "all", servers = 1, workers = 2}]
)";

struct application {
  embedded_node spawn(std::vector<std::string> settings = {}, const std::string& name = "all") {
    return spawn_node(system,
                      {.text = endless, .settings = std::move(settings), .out = folder.path}, name);
  }

  model_snapshot snapshot_of(const server_handle& owner) const {
    model_snapshot result;
    self->request(owner, patience, get_snapshot{})
        .receive([&](const model_snapshot& found) { result = found; },
                 [](const caf::error& why) { FAIL(to_string(why)); });
    return result;
  }

  template <class Message>
  Message await() const {
    std::optional<Message> found;
    self->receive([&](const Message& next) { found = next; }, caf::after(patience) >> [] {});
    return found.value();
  }

  void listen_to(const worker_handle& whom, int64_t every) const {
    caf::anon_send(whom, subscribe{caf::actor_cast<caf::actor>(self), every});
  }

  scratch_folder folder;
  caf::actor_system_config config;
  caf::actor_system system{config};
  caf::scoped_actor self{system};
};

} // namespace

TEST_CASE("an embedded server tells of its steps, takes a rate, and is resumed after leaving") {
  application host;
  model_snapshot still;
  {
    const auto node = host.spawn();
    const auto server = node.servers().at(0);
    host.listen_to(server, 50);
    CHECK(host.await<model_update>().step % 50 == 0);
    caf::anon_send(server, set_learning_rate{0});
    for (const auto asked_at = host.snapshot_of(server).step;
         host.await<model_update>().step < asked_at + 500;)
      still = host.snapshot_of(server);
    caf::anon_send(server, leave_run{});
    CHECK(host.await<run_end>().status == "interrupted");
    CHECK(node.wait_for(patience).has_value());
    CHECK(host.snapshot_of(server).tensors.at("weight").reals == still.tensors.at("weight").reals);
  }
  const auto again = host.spawn();
  const auto resumed = host.snapshot_of(again.servers().at(0));
  CHECK(resumed.step > still.step);
  CHECK(resumed.tensors.at("weight").reals == still.tensors.at("weight").reals);
}

TEST_CASE("an embedded worker leaves, and the other goes on") {
  application host;
  const auto node = host.spawn();
  host.snapshot_of(node.servers().at(0));
  host.listen_to(node.servers().at(0), 100);
  caf::anon_send(node.workers().at(1), leave_run{});
  auto news = host.await<run_event>();
  while (news.kind != "left")
    news = host.await<run_event>();
  CHECK(news.actor == "worker-1");
  for (const auto left_at = host.snapshot_of(node.servers().at(0)).step;
       host.await<model_update>().step <= left_at;)
    CHECK_FALSE(node.wait_for({}));
}

TEST_CASE("embedded peers finish, and a late subscriber hears so") {
  application host;
  const auto node =
      host.spawn({"run.steps=30", "protocol.kind=gossip", "node=[{name='all', peers=2}]"});
  CHECK(node.wait_for(patience).value().status == "finished");
  host.listen_to(node.peers().at(1), 1);
  CHECK(host.await<run_end>().status == "finished");
  CHECK(host.snapshot_of(node.peers().at(1)).tensors.at("weight").shape == std::vector<int64_t>{3});
}

TEST_CASE("a peer's updates have its loss") {
  application host;
  const auto node = host.spawn({"model={kind='linear'}", "data.kind=regression",
                                "protocol.kind=gossip", "node=[{name='all', peers=2}]"});
  host.listen_to(node.peers().at(0), 1);
  CHECK(host.await<model_update>().loss > 0);
}

TEST_CASE("spawn_node names what stands in its way") {
  application host;
  require_mention(message_of<setup_error>([&] { host.spawn({}, "nobody"); }), "no such node");
  require_mention(message_of<setup_error>([&] { host.spawn({"node.1={name='far', workers=1}"}); }),
                  "middleman");
  require_mention(
      message_of<setup_error>([&] { host.spawn({"model={kind='external'}", "node.0.workers=1"}); }),
      "starling::join");
  const auto first = host.spawn();
  require_mention(message_of<setup_error>([&] { host.spawn(); }), "running node all");
}

} // namespace starling::test::node_tests
