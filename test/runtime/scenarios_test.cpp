// Random clusters under random faults. STARLING_SEEDS says how many; `make scenarios` runs 2,000.

#include <regex>

#include <starling/actors/faults/tolerance.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/catch.hpp>
#include <starling/test/support/simulated.hpp>

namespace starling::test::scenarios_tests {
namespace {

using strings = std::vector<std::string>;

class scenario_writer {
public:
  explicit scenario_writer(int seed)
      : seed_(seed), draws_(static_cast<uint64_t>(seed), "scenario") {}

  std::string gossip_file() {
    const auto algorithm =
        one_of({"adpsgd", "adpsgd", "sgp", "dpsgd", "choco", "clipped_gossip", "learn"});
    servers_ = 1;
    workers_ = algorithm == "learn" ? 4 + draws_.below(3) : 2 + draws_.below(6);
    auto text = preamble() + "[gossip]\nalgorithm = '" + algorithm + "'\n";
    if (algorithm == "sgp")
      text += maybe("overlap = true\n");
    if (algorithm == "learn")
      text += maybe("non_iid = true\n") + "[aggregation]\nrule = 'median'\nbyzantine = 1\n";
    else
      text += "topology = " +
              one_of({"'ring'", "'torus'",
                      algorithm.starts_with('c') ? "'complete'" : "'exponential'"}) +
              "\n";
    if (algorithm == "choco")
      text += "[compression]\n" + one_of({"kind = 'sign'\n", "kind = 'local_topk'\nk = 5\n"});
    if (algorithm == "learn" || algorithm == "clipped_gossip")
      text +=
          maybe(attack("worker-1", {"reverse", "alie", "nan", "silent", "equivocate", "stale"}));
    text += "[protocol]\n" + maybe("min_workers = 3\n").substr(0, workers_ < 3 ? 0 : text.npos);
    for (int rank = 0; rank < workers_; ++rank)
      text += fmt::format("[[node]]\nname = 'n{}'\npeers = 1\n", rank) +
              one_of({"", "", "simulation.step_time = '1ms'\n", "simulation.step_time = '50ms'\n"});
    for (int count = draws_.below(5); count > 0; --count)
      text += fault();
    return std::regex_replace(text, std::regex("'(server|worker)-"), "'peer-");
  }

  std::string cluster_file() {
    auto text = preamble() + "[worker]\n" + worker_and_codec();
    has_local_steps_ = text.find("local_steps") != text.npos;
    keeps_few_ = text.find("k = ") != text.npos;
    text += protocol();
    text += nodes();
    for (int count = draws_.below(5); count > 0; --count)
      text += fault();
    return text;
  }

  std::string partitioned_file() {
    has_liars_ = false;
    workers_ = 2 + draws_.below(5);
    servers_ = std::max(1, draws_.below(4));
    auto text =
        preamble() + "[exchange]\nkind = 'partitioned'\n[worker]\n" + maybe("local_steps = 2\n");
    text += "[compression]\n" + one_of({"", "kind = 'bf16'\n", "kind = 'int8'\nblock_size = 4\n"});
    text += "[protocol]\n" + maybe("min_workers = " + some_workers() + "\n");
    text += "[aggregation]\n" +
            one_of({"", "", "quorum = " + some_workers() + "\n", "deadline = '30ms'\n"});
    text += "[optimizer]\n" + maybe("clip = 0.5\n") + maybe("momentum = 0.5\n") + nodes();
    for (int count = draws_.below(5); count > 0; --count)
      text += fault();
    return text;
  }

private:
  std::string preamble() {
    auto text = fmt::format("[run]\nseed = {}\nsteps = {}\n", seed_, steps_);
    text += maybe("checkpoint_every = 7\n");
    text += "[model]\nkind = 'synthetic'\nparameters = 33\n";
    text += "[network]\ntimeout = '200ms'\njoin_timeout = '10s'\n";
    text += "[simulation]\n" + maybe("serialize = true\n");
    text += "bandwidth = " + one_of({"'1Gbit'", "'200kbit'"}) + "\n";
    return text + "latency = " + one_of({"'0s'", "'1ms'", "'30ms'"}) + "\n";
  }

  std::string one_of(const std::vector<std::string>& options) {
    return options[draws_.below(options.size())];
  }
  std::string maybe(const std::string& text) { return one_of({text, ""}); }
  std::string some_workers() { return std::to_string(1 + draws_.below(workers_)); }

  std::string worker_and_codec() {
    const auto kind = one_of({"none", "none", "none", "none", "sign", "int8", "true_topk", "sketch",
                              has_liars_ ? "fp16" : "local_topk"});
    is_compressed_ = kind != "none";
    auto text = one_of({"", kind == "sketch" ? "" : "momentum = 0.5\n",
                        "local_steps = 2\n" + maybe("optimizer.momentum = 0.5\n")});
    text += "[compression]\nkind = '" + kind + "'\n";
    text += kind.ends_with("topk") ? "k = 3\n" : "";
    text += kind == "sketch" ? "k = 3\ncolumns = 9\n" : "";
    return text +
           one_of({"", "", "", "download = 'bf16'\n", "download = 'topk'\ndownload_k = 4\n"});
  }

  std::string protocol() {
    if (has_liars_)
      return robust_protocol();
    auto text = "[protocol]\n" + maybe("min_workers = " + some_workers() + "\n");
    const auto rule = one_of({"sync", "sync", "none", "bounded", "sa_asgd", "asap", "dasgd"});
    if (rule == "sync")
      text += "kind = 'sync'\n[aggregation]\n" + one_of({"", "quorum = " + some_workers() + "\n",
                                                         "sample = " + some_workers() + "\n"});
    else
      text += "[staleness]\nrule = '" + rule + "'\n";
    if (rule == "sa_asgd")
      text += "softsync = " + some_workers() + "\n";
    if (rule == "bounded" || rule == "asap")
      text += "limit = " + some_workers() + "\n";
    const bool would_diverge = has_local_steps_ && (rule != "sync" || keeps_few_);
    return rule == "dasgd" ? text
                           : text + "[optimizer]\n" +
                                 one_of({"", would_diverge ? "" : "momentum = 0.5\n",
                                         is_compressed_ ? "" : "kind = 'adamw'\n"});
  }

  std::string robust_protocol() {
    const bool servers_lie = servers_ == 5;
    auto text = "[protocol]\n" + maybe("min_workers = 5\n");
    const bool is_sync = servers_lie || draws_.below(2) == 0;
    text += is_sync ? "kind = 'sync'\n" : "kind = 'async'\n";
    text += "[aggregation]\nbyzantine = 1\n" + maybe("pre = ['nnm']\n");
    text += "rule = " + one_of({"'median'", "'krum'", "'mda'", "'centered_clipping'"}) + "\n";
    text += one_of({"", fmt::format("quorum = {}\n", workers_), is_sync ? "sample = 6\n" : ""});
    text += maybe("deadline = '50ms'\n");
    if (servers_lie)
      text += "[replication]\nkind = 'byzantine'\n" + maybe("exchange = 'gradients'\n") +
              maybe("gather_every = 3\n");
    text += maybe(attack("worker-1", {"reverse", "alie", "opt_ipm", "nan", "silent"}));
    return servers_lie ? text + maybe(attack("server-1", {"equivocate", "inf", "stale", "silent"}))
                       : text;
  }

  std::string attack(const std::string& target, const std::vector<std::string>& names) {
    auto text = "[[fault]]\nkind = 'attack'\ntargets = ['" + target + "']\n";
    text += "attack = '" + one_of(names) + "'\n";
    return text + maybe(fmt::format("at_step = {}\n", draws_.below(steps_)));
  }

  std::string nodes() {
    int placed = draws_.below(2);
    auto text = fmt::format("[[node]]\nname = 'hub'\nservers = 1\nworkers = {}\n", placed);
    for (int backup = 1; backup < servers_; ++backup)
      text += fmt::format("[[node]]\nname = 'backup{}'\nservers = 1\n", backup);
    while (placed < workers_) {
      const int count = std::min(workers_ - placed, 1 + draws_.below(2));
      text += fmt::format("[[node]]\nname = 'n{}'\nworkers = {}\n", placed, count);
      text += maybe("simulation.step_time = " + one_of({"'1ms'", "'50ms'", "'500ms'"}) + "\n");
      placed += count;
    }
    return text;
  }

  std::string fault() {
    const auto kind = one_of({"crash", "crash", "freeze", "slow", "drop", "duplicate", "delay",
                              "bandwidth", "partition"});
    auto text = "[[fault]]\nkind = '" + kind + "'\n";
    const auto worker = fmt::format("targets = ['worker-{}']\n", draws_.below(workers_));
    // The draw favours server-0, which starts as the primary.
    const int rank = draws_.below(1 + draws_.below(servers_));
    const auto server = kind == "slow" ? worker : fmt::format("targets = ['server-{}']\n", rank);
    const auto both = fmt::format("targets = ['server-{}', 'worker-0']\n", rank);
    text += one_of({worker, servers_ > 1 ? both : worker, server, servers_ > 1 ? server : worker,
                    kind == "partition" ? worker : ""});
    const auto at = fmt::format("at = '{}ms'\n", draws_.below(400));
    text += one_of({"", at, fmt::format("at_step = {}\n", draws_.below(steps_))});
    text += one_of({"", "duration = '15ms'\n", "duration = '210ms'\n", "duration = '1s'\n"});
    if (kind == "slow")
      text += "factor = " + one_of({"2", "30"}) + "\n";
    if (kind == "drop" || kind == "duplicate")
      text += "probability = " + one_of({"0.05", "0.1", "0.3", "1"}) + "\n";
    if (kind == "delay")
      text += "delay = " + one_of({"'5ms'", "'100ms'", "'300ms'"}) + "\n";
    if (kind == "bandwidth")
      text += "rate = " + one_of({"'10kbit'", "'1Mbit'"}) + "\n";
    return text;
  }

  int seed_;
  random_stream draws_;
  bool is_compressed_ = false;
  bool has_local_steps_ = false;
  bool keeps_few_ = false;
  bool has_liars_ = draws_.below(3) == 0;
  int workers_ = has_liars_ ? 6 + draws_.below(2) : 1 + draws_.below(6);
  int servers_ = has_liars_ && draws_.below(2) == 0 ? 5 : std::max(1, draws_.below(4));
  int steps_ = 20 + draws_.below(60);
};

/// Whether every round had every worker's gradient, and no state can have been lost with a worker.
bool had_full_rounds(const simulated_run& run) {
  const auto& cluster = run.run.cluster;
  const bool has_lost_state =
      cluster.workers_keep_state() &&
      (std::ranges::count(run.run.faults, fault_kind::crash, &fault::kind) > 0 ||
       run.updates != run.run.training.steps);
  return cluster.protocol.kind == config::protocol_kind::sync && !has_lost_state &&
         cluster.compression.download == config::codec_kind::none &&
         !run.run.training.aggregation.is_on() &&
         std::ranges::all_of(run.result.records, [&](const auto& item) {
           return item.second.applied == run.run.training.steps;
         });
}

} // namespace

TEST_CASE("random clusters keep their invariants under random faults", "[scenarios]") {
  const int seeds = seeds_wanted();
  int tolerated = 0;
  int compared = 0;
  const bool is_partitioned = GENERATE(false, true);
  for (int seed = 0; seed < seeds; ++seed) {
    const auto text = is_partitioned ? scenario_writer(seed).partitioned_file()
                                     : scenario_writer(seed).cluster_file();
    INFO("To replay it, give this file to `starling simulate`:\n" << text);
    const simulated_run run(text);
    CAPTURE(run.violations);
    REQUIRE(run.violations.empty());
    if (why_not_tolerated(run.run.faults, run.run.cluster, run.run.training.aggregation))
      continue;
    ++tolerated;
    REQUIRE(run.result.end.reason.empty());
    REQUIRE(run.result.steps == run.run.training.steps);
    if (run.run.faults.empty() || !had_full_rounds(run))
      continue;
    const simulated_run calm(text, {"fault=", "exchange.kind=star"});
    if (had_full_rounds(calm)) {
      ++compared;
      REQUIRE(run.theta() == calm.theta());
    }
  }
  // The checks above must not go unused.
  CHECK(tolerated > seeds / 2);
  CHECK(compared > seeds / 40);
}

TEST_CASE("random peers finish under random faults, and go on after an interruption",
          "[scenarios]") {
  int tolerated = 0;
  for (int seed = 0; seed < seeds_wanted() / 2; ++seed) {
    const auto text = scenario_writer(seed).gossip_file();
    const bool is_calm = text.find("[[fault]]") == text.npos;
    INFO("To replay it, give this file to `starling simulate`:\n" << text);
    const simulated_run run(
        text, {}, is_calm ? std::optional(std::chrono::milliseconds(seed % 300)) : std::nullopt);
    CAPTURE(run.violations);
    REQUIRE(run.violations.empty());
    if (why_not_tolerated(run.run.faults, run.run.cluster, run.run.training.aggregation))
      continue;
    ++tolerated;
    // A fault may part two peers before their first exchange, and for good.
    const auto has_mixed = [](const auto& item) { return item.second.counters.exchanges > 0; };
    if (is_calm || std::ranges::any_of(run.result.peers, has_mixed))
      REQUIRE(run.result.end.reason.empty());
    else
      require_mention(run.result.end.reason, "never mixed");
    REQUIRE(run.result.steps == run.run.training.steps);
    const auto start = make_learner(run.run.task)->initial_weights().parameters;
    REQUIRE(kernels::norm(run.result.final_model.parameters) < kernels::norm(start));
  }
  CHECK(tolerated > seeds_wanted() / 4);
}

TEST_CASE("random clusters go on from wherever they were interrupted", "[scenarios]") {
  for (int seed = 0; seed < seeds_wanted() / 4; ++seed) {
    const auto text = scenario_writer(seed).cluster_file();
    const auto calm = text.find("[[fault]]") == text.npos ? strings{} : strings{"fault="};
    const std::chrono::microseconds moment(random_stream(seed, "interruption").below(400'000));
    INFO("Interrupted after " << moment.count() << " us, without the faults:\n" << text);
    const simulated_run run(text, calm, moment);
    CAPTURE(run.violations);
    REQUIRE(run.violations.empty());
    REQUIRE(run.result.end.reason.empty());
    REQUIRE(run.result.steps == run.run.training.steps);
  }
}

} // namespace starling::test::scenarios_tests
