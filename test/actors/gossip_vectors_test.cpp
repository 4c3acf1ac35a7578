#include <fmt/format.h>

#include <starling/actors/algorithms/mixing/mixing.hpp>
#include <starling/actors/protocol/transfer.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/peer_scene.hpp>
#include <starling/test/support/vectors.hpp>

namespace starling::test::gossip_vectors_tests {
namespace {

using gossip::edge;
using nlohmann::json;

settings settings_for(const json& item, const std::string& algorithm) {
  const std::map<std::string, std::string> tables{{"steps", "run"},
                                                  {"lr", "optimizer"},
                                                  {"momentum", "optimizer"},
                                                  {"weight_decay", "optimizer"},
                                                  {"nesterov", "optimizer"}};
  const auto& params = item["params"];
  std::vector<std::string> assignments{"gossip.algorithm=" + algorithm};
  for (const auto& [name, value] : params.items()) {
    const auto table = tables.contains(name) ? tables.at(name) : "gossip";
    if (name != "world_size")
      assignments.push_back(fmt::format("{}.{}={}", table, name, value.dump()));
  }
  return peer_settings(params.value("world_size", 2), assignments);
}

void require_vector(const json& item, const tensor& actual, const json& expected) {
  require_near(values_of(actual), floats_of(expected), item["atol"], item["rtol"]);
}

bool is_refused(const json& item) {
  if (item["expected"].value("refused", false))
    CHECK_THROWS_AS(settings_for(item, "sgp"), config::error);
  return item["expected"].contains("refused");
}

json ranks_of(const std::vector<edge>& edges, double weight) {
  auto ranks = json::array();
  for (const auto& next : edges) {
    ranks.push_back(next.peer);
    CHECK(is_near(next.weight, weight));
  }
  return ranks;
}

void check_schedule(const json& item) {
  if (is_refused(item))
    return;
  const auto graph = settings_for(item, "sgp").gossip->graph;
  const auto& expected = item["expected"];
  for (int rank = 0; rank < graph.size(); ++rank) {
    CHECK(graph.is_passive(rank) == expected["passive"][rank]);
    for (int step = 0; step < item["params"]["steps"]; ++step) {
      CHECK(ranks_of(graph.out(rank, step), expected["weight"]) == expected["out"][step][rank]);
      CHECK(ranks_of(graph.in(rank, step), expected["weight"]) == expected["in"][step][rank]);
    }
  }
}

void check_weights(const json& item) {
  if (is_refused(item))
    return;
  const auto graph = settings_for(item, "sgp").gossip->graph;
  for (int rank = 0; rank < graph.size(); ++rank) {
    std::vector<double> row(static_cast<size_t>(graph.size()));
    row[rank] = 1;
    for (const auto& [peer, weight] : graph.out(rank, 0))
      row[rank] -= weight;
    for (const auto& [peer, weight] : graph.in(rank, 0))
      row[peer] += weight;
    require_near(row, floats_of(item["expected"]["matrix"][rank]));
  }
}

/// With real peers, over a bad link.
void check_steps(const json& item) {
  std::vector<floats> starts;
  for (const auto& row : item["input"]["x"])
    starts.push_back(floats_of(row));
  peer_scene scene(settings_for(item, item["op"]), starts, [&](int rank, const assignment& work) {
    return decoded{.dense = tensor_of(floats_of(item["input"]["target"][rank]))}.added_to(
        work.values.parameters, -1);
  });
  scene.trouble = 0.2;
  const auto reports = scene.finish();
  REQUIRE(reports.size() == starts.size());
  const auto& expected = item["expected"];
  for (const auto& [rank, report] : reports) {
    require_vector(item, report.values.parameters,
                   expected[expected.contains("z") ? "z" : "x"][rank]);
    CHECK(is_near(report.weight, expected.contains("w") ? expected["w"][rank].get<double>() : 1));
  }
}

/// The steps of `adpsgd`'s exchange, which the cases take in an order of their own.
struct exchanges {
  explicit exchanges(const json& item) {
    const auto given = settings_for(item, "adpsgd");
    for (const auto& row : item["input"]["x"])
      peers.emplace_back(given.cluster.optimizer, given.cluster.worker, 1,
                         weights{tensor_of(floats_of(row))});
  }

  void descend(int rank, const json& gradient) {
    peers[rank].descend(peers[rank].accept({tensor_of(floats_of(gradient))}));
  }

  void take(const std::string& event, int inviter, int guest) {
    auto& [seen, sender, receiver, posted] = links[{inviter, guest}];
    auto& own = peers[inviter].values.parameters;
    auto& theirs = peers[guest].values.parameters;
    if (event == "snapshot") {
      seen = theirs;
    } else if (event == "commit") {
      const auto met = kernels::meet_half_way(own, seen);
      own = met.middle;
      posted = peer_values{.values = met.their_change};
      sender.post(posted);
    } else if (receiver.receive(posted) == channel::arrival::fresh) {
      theirs = decoded{.dense = std::get<peer_values>(posted).values}.added_to(theirs);
    }
  }

  struct exchange {
    tensor seen;
    channel sender{liveness_timing{}};
    channel receiver{liveness_timing{}};
    packet posted;
  };

  std::vector<gossip::peer_model> peers;
  std::map<std::pair<int, int>, exchange> links;
};

void play_round(exchanges& run, const json& round) {
  for (int rank = 0; rank < std::ssize(run.peers); ++rank) {
    if (!round["lr"].is_null())
      run.peers[rank].fixed_lr = round["lr"];
    if (!round["grads"][rank].is_null())
      run.descend(rank, round["grads"][rank]);
  }
  for (const auto& pair : round["pairs"])
    for (const auto* event : {"snapshot", "commit", "deliver"})
      run.take(event, pair[0], pair[1]);
}

void check_adpsgd(const json& item) {
  exchanges run(item);
  for (const auto& round : item["input"].value("rounds", json::array()))
    play_round(run, round);
  for (const auto& next : item["input"].value("events", json::array())) {
    if (next["event"] == "grad")
      run.descend(next["rank"], next["grad"]);
    else
      run.take(next["event"], next["initiator"], next["responder"]);
  }
  for (size_t rank = 0; rank < run.peers.size(); ++rank)
    require_vector(item, run.peers[rank].values.parameters, item["expected"]["x"][rank]);
}

void check_clipping(const json& item) {
  const auto given = settings_for(item, "clipped_gossip");
  const auto& input = item["input"];
  gossip::peer_model own({}, {}, 1, {tensor_of(floats_of(input["x"]))});
  const auto rule = make_mixing_rule(*given.gossip, {{}, input["x"].size()}, {});
  std::vector<edge> from;
  for (int rank = 0; const auto& theirs : input["neighbours"]) {
    rule->take(own, rank, {.values = tensor_of(floats_of(theirs))}, false);
    from.push_back({rank, input["weights"][rank]});
    ++rank;
  }
  rule->mix(own, from);
  require_vector(item, own.values.parameters, item["expected"]["x"]);
}

} // namespace

TEST_CASE("gossip matches its reference vectors", "[vectors]") {
  const std::map<std::string, void (*)(const json&)> checks{{"schedule", check_schedule},
                                                            {"weights", check_weights},
                                                            {"dpsgd", check_steps},
                                                            {"sgp", check_steps},
                                                            {"adpsgd", check_adpsgd},
                                                            {"adpsgd_events", check_adpsgd},
                                                            {"clipped_gossip", check_clipping}};
  for (const auto& item : load_cases("topologies.json")) {
    INFO(item["name"]);
    checks.at(item["op"])(item);
  }
}

} // namespace starling::test::gossip_vectors_tests
