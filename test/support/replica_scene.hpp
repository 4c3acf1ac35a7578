#pragma once

#include <numeric>
#include <set>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/actors/server/server.hpp>
#include <starling/actors/worker/worker.hpp>
#include <starling/kernels/random.hpp>
#include <starling/test/support/fixture.hpp>

namespace starling::test {

/// A real server and real workers whose loops take their own steps, on a link that may lose, repeat
/// and reorder.
///
/// The model has a weight for each position in the data, and a gradient is 1 at those of its batch.
/// A loop adds 1 wherever the aggregate is above 0. So a model counts how often it has been trained
/// on each position.
class replica_scene {
public:
  static constexpr size_t positions = 800;
  static constexpr int64_t examples = 50;
  static constexpr int64_t batch = 2;
  static constexpr size_t buckets = 3; ///< If the assignments name a kind of exchange.

  enum class activity : uint8_t { joining, dealing, computing, waiting, replaying, donating };

  /// One incarnation of a worker with its loop, or of the server.
  // NOLINTNEXTLINE(misc-multiple-inheritance): the second base is only a weak pointer.
  struct life : recorder, std::enable_shared_from_this<life> {
    explicit life(replica_scene& around) : scene(around) {}

    void carry(packet message) override { scene.carry(message); }

    bool stepped(const update_record& update, const weights& /*model*/) override {
      return update.step % 10 == 0;
    }

    void checkpointed(member /*who*/, saved_state state) override {
      scene.checkpoint = std::move(state);
    }

    void assign(assignment work) override {
      using enum assignment::purpose;
      if (work.what == save) {
        doing = activity::donating;
        answer(saved_loop{
            id, {.round = round, .step = step, .values = {tensor_of(counts)}, .objects = objects}});
      } else if (work.what == deal) {
        take(work.examples);
      } else if (work.what == finish) {
        counts = values_of(work.values.parameters);
      } else {
        begin(work);
      }
    }

    void begin(const assignment& work) {
      const auto& brief = work.brief.value();
      const auto before = counts;
      if (brief.state) {
        counts = values_of(brief.state->values.parameters);
        step = brief.state->step;
      } else if (const auto mean = values_of(work.values.parameters); !mean.empty()) {
        for (size_t index = 0; index < positions; ++index)
          counts[index] += mean[index] > 0 ? 1 : 0;
        ++step;
        scene.applied[step].insert(counts);
        scene.built_upon[step - 1].insert(before);
      }
      if (brief.state || brief.lease != lease)
        std::tie(hand, lease) = std::pair(std::set<int64_t>(), 0);
      std::tie(id, round, is_behind) = std::tuple(work.id, work.round, brief.is_behind);
      const auto& known = scene.models_.try_emplace({servers[round], round}, counts).first->second;
      scene.disagreements += known == counts ? 0 : 1;
      compute();
    }

    void take(const dealt_examples& dealt) {
      if (dealt.serial != serial || doing != activity::dealing)
        return;
      if (std::exchange(lease, dealt.lease) != dealt.lease)
        hand.clear();
      hand.insert(numbers_in(dealt.positions).begin(), numbers_in(dealt.positions).end());
      compute();
    }

    void compute() {
      const bool is_done = step == scene.given_.training.steps;
      const bool is_dealt = !scene.given_.training.aggregation.is_on();
      if (!is_dealt)
        hand = {batch * step, batch * step + 1};
      if (!is_done && std::ssize(hand) < batch) {
        doing = activity::dealing;
        answer(deal_wish{++serial, lease, examples, batch + scene.draws_.below(4)});
        return;
      }
      floats gradient(positions);
      std::vector<int64_t> used;
      while (!is_done && std::ssize(used) < batch)
        gradient.at(used.emplace_back(hand.extract(hand.begin()).value())) = 1;
      batches.push_back(used);
      doing = is_behind ? activity::replaying : activity::computing;
      const loop_report report{.is_idle = is_done || is_behind,
                               .positions = is_dealt ? tensor::of(used) : tensor(),
                               .step = step,
                               .weights_digest = scene.digest_of(counts)};
      // A backward pass may announce a bucket, and may then add to it.
      const bool is_early = scene.has_fragments() && !report.is_idle && scene.draws_.below(2) == 0;
      const bool is_final = !is_early || scene.draws_.below(10) > 0;
      if (is_early)
        answer(early_bucket{id, static_cast<size_t>(scene.draws_.below(buckets)),
                            tensor_of(is_final ? gradient : floats(positions, 1))});
      scene.system.after(
          std::chrono::microseconds(2000 + scene.draws_.below(slowest)),
          [self = shared_from_this(), result = contribution{.gradient = tensor_of(gradient),
                                                            .id = id,
                                                            .loop = report,
                                                            .is_as_announced = is_final}] {
            self->doing = result.id == self->id ? activity::waiting : self->doing;
            self->answer(result);
          });
    }

    template <class Message>
    void answer(Message message) const {
      caf::anon_send(caf::actor_cast<member_actor>(actor), std::move(message));
    }

    replica_scene& scene;
    caf::actor_addr actor;
    activity doing = activity::joining;
    floats counts = floats(positions);
    std::vector<std::vector<int64_t>> batches;
    std::map<int64_t, uint64_t> servers; ///< The incarnation that has sent each round's job.
    tensor objects;
    std::set<int64_t> hand;
    uint64_t id = 0;
    int64_t round = 0, step = 0, lease = 0, serial = 0;
    int slowest = 10'000;
    bool is_behind = false;
    bool is_cut_off = false;
    int side = 0; ///< Of a partition.
  };

  replica_scene(int count, std::vector<std::string> assignments, uint64_t seed = 0)
      : given_(count, with_defaults(std::move(assignments))), draws_(seed, "replica scene") {
    given_.training.site = update_site::replicas;
    given_.training.compressed.keys.block_size = 16;
    if (auto& exchange = given_.training.exchange; exchange.is_demanded) {
      exchange.bucket_values_min = positions / buckets;
      exchange.has_fragments = true;
    }
    workers.resize(static_cast<size_t>(count));
    backups.resize(static_cast<size_t>(given_.cluster.servers() - 1));
    for (int rank = 0; rank < given_.cluster.servers(); ++rank)
      start_server(rank);
    for (int rank = 0; rank < count; ++rank)
      start_worker(rank);
  }

  /// From the last checkpoint.
  void start_server(int rank = 0) {
    auto& place = rank == 0 ? server : backups.at(rank - 1);
    const auto own = replace(place, member::server(rank));
    place->actor = system.start(own,
                                make_server({.own = own,
                                             .host = place,
                                             .training = given_.training,
                                             .start = {tensor::zeros(positions)},
                                             .min_workers = given_.cluster.protocol.min_workers,
                                             .resume_from = checkpoint,
                                             .servers = given_.cluster.servers(),
                                             .replication = given_.cluster.replication,
                                             .application = application_run{true}}),
                                place);
  }

  void start_worker(int rank) {
    auto& worker = workers.at(rank);
    const auto own = replace(worker, member::worker(rank));
    worker->actor =
        system.start(own,
                     make_worker({.own = own,
                                  .host = worker,
                                  .sizes = {positions},
                                  .servers = given_.cluster.servers(),
                                  .compressed = given_.training.compressed,
                                  .loop = loop_traits{},
                                  .site = update_site::replicas,
                                  .may_own = given_.training.lets_workers_own(),
                                  .with_fragments = has_fragments() ? std::optional(given_.training)
                                                                    : std::nullopt}),
                     worker);
  }

  bool has_fragments() const { return given_.training.exchange.has_fragments; }

  static void kill(std::shared_ptr<life>& victim) {
    if (victim)
      caf::anon_send_exit(std::exchange(victim, nullptr)->actor, caf::exit_reason::kill);
  }

  /// Returns whether it has come true within ten minutes.
  bool run_until(const std::function<bool()>& is_reached) {
    while (!is_reached())
      if (!system.step(std::chrono::minutes(10)))
        return false;
    return true;
  }

  bool finish() {
    return run_until([&] { return server->result.has_value(); });
  }

private:
  static std::vector<std::string> with_defaults(std::vector<std::string> assignments) {
    assignments.insert(assignments.begin(),
                       {"protocol.kind=sync", "run.steps=40", "network.timeout=200ms"});
    return assignments;
  }

  static int64_t digest_of(const floats& counts) {
    int64_t sum = 1;
    for (int64_t index = 0; const float count : counts)
      sum += ++index * static_cast<int64_t>(count);
    return sum;
  }

  identity replace(std::shared_ptr<life>& place, member who) {
    kill(place);
    place = std::make_shared<life>(*this);
    return {who, ++incarnations_, liveness_timing::of(given_.cluster.network)};
  }

  life* find(member who) const {
    if (who.kind == role::worker)
      return workers.at(who.rank).get();
    return (who.rank == 0 ? server : backups.at(who.rank - 1)).get();
  }

  /// A commit shows as the first job for its next round.
  void note_commit(const model& job) {
    if ((!job.values.parameters.empty() || job.exchanged.staged) &&
        commits_.emplace(job.head.epoch, job.seq).second && !job.loop.value().is_behind &&
        commits_.rbegin()->first > job.head.epoch)
      ++deposed_commits;
  }

  void carry(const packet& message) {
    if (const auto* job = std::get_if<model>(&message))
      note_commit(*job);
    sent_bytes[head_of(message).from] += tensor_bytes(message);
    for (int copies = draws_.uniform() < trouble ? 2 : 1; copies > 0; --copies) {
      if (draws_.uniform() < trouble)
        continue;
      // A state takes several steps to travel.
      const auto* job = std::get_if<model>(&message);
      const bool is_large = std::holds_alternative<loop_state_reply>(message) ||
                            (job != nullptr && job->loop.value().state);
      const int late = trouble > 0 ? draws_.below(is_large ? 40'000 : 3000) : 0;
      system.after(std::chrono::microseconds(500 + late), [this, message] { arrive(message); });
    }
  }

  void arrive(const packet& message) const {
    const auto& head = head_of(message);
    const auto* from = find(head.from);
    auto* to = find(head.to);
    if (are_workers_apart && head.from.kind == head.to.kind)
      return;
    if (to == nullptr || to->is_cut_off ||
        (from != nullptr && (from->is_cut_off || from->side != to->side)))
      return;
    if (const auto* job = std::get_if<model>(&message))
      to->servers[job->seq] = std::max(to->servers[job->seq],
                                       head.incarnation + 1000 * static_cast<uint64_t>(head.epoch));
    deliver(to->actor, message);
  }

  settings given_;
  random_stream draws_;
  uint64_t incarnations_ = 0;
  std::map<std::pair<uint64_t, int64_t>, floats> models_; ///< By server and round.
  std::set<std::pair<int64_t, int64_t>> commits_;         ///< Their epochs and rounds.

public:
  int deposed_commits = 0; ///< Made by a primary after one of its successor's.
  bool are_workers_apart = false;
  std::map<member, size_t> sent_bytes; ///< In tensors.
  double trouble = 0;    ///< The share of messages that are lost, and the share that are repeated.
  int disagreements = 0; ///< How often a loop began a round with other weights than another had.
  std::optional<saved_state> checkpoint;
  std::map<int64_t, std::set<floats>> applied;    ///< By step: the models that any loop has made…
  std::map<int64_t, std::set<floats>> built_upon; ///< …and those that it has taken a step from.
  std::shared_ptr<life> server;
  std::vector<std::shared_ptr<life>> backups;
  std::vector<std::shared_ptr<life>> workers; ///< Null while it is dead.
  test_system system;
};

} // namespace starling::test
