#include <bit>

#include <caf/send.hpp>

#include <starling/actors/protocol/serialization.hpp>
#include <starling/kernels/random.hpp>
#include <starling/runtime/simulation/simulation.hpp>

namespace starling {
namespace {

/// Computes at once, and answers when a step would have ended on its machine.
class simulated_trainer : public trainer {
public:
  simulated_trainer(virtual_system& clock, std::shared_ptr<learner> model, int rank,
                    config::simulated_machine machine, duration own_work, uint64_t seed)
      : clock_(clock),
        learner_(std::move(model)),
        rank_(rank),
        machine_(machine),
        own_work_(own_work),
        draws_(seed, "step times", static_cast<uint64_t>(rank)) {}

  void serve(const caf::actor& worker) { worker_ = worker.address(); }

  void assign(assignment work) override {
    auto result = learner_->compute(rank_, work);
    result.id = work.id;
    result.took = std::chrono::ceil<duration>(machine_.step_time *
                                              (1 + machine_.jitter * draws_.uniform(-1, 1)));
    const auto pause = result.took + own_work_;
    clock_.after(pause, [worker = worker_, result = std::move(result)] {
      caf::anon_send(caf::actor_cast<caf::actor>(worker), result);
    });
  }

private:
  virtual_system& clock_;
  std::shared_ptr<learner> learner_;
  int rank_;
  config::simulated_machine machine_;
  duration own_work_;
  random_stream draws_;
  caf::actor_addr worker_;
};

std::function<uint64_t()> incarnations_from(uint64_t seed) {
  return [draws = std::make_shared<random_stream>(seed, "incarnations")] {
    return draws->bits() | 1U;
  };
}

} // namespace

simulation::simulation(virtual_system& clock, const plan& run, std::shared_ptr<observer> host,
                       checkpoint_source checkpoints, std::function<void(packet)> interceptor)
    : clock_(clock),
      interceptor_(std::move(interceptor)),
      adversary_(std::make_shared<adversary>(run, std::bind_front(&simulation::deliver, this))),
      network_(std::make_shared<simulated_network>(clock, run, adversary_->rushing(),
                                                   std::bind_front(&simulation::deliver, this))),
      actors_(clock.get(), run,
              {.out = network_,
               .host = std::move(host),
               .next_incarnation = incarnations_from(run.task.seed),
               .checkpoints = std::move(checkpoints),
               .helper = adversary_,
               .desk = desk_},
              addresses_),
      where_(run.place(run.owner_nodes().front())),
      model_(make_learner(run.task, where_)),
      seed_(run.task.seed),
      churn_(clock, run, actors_, desk_, std::bind_front(&simulation::replace, this)) {
  for (int rank = 0; rank < run.cluster.servers(); ++rank)
    actors_.add_server(rank, where_.kernels);
  auto shortest_step_time = duration::max();
  for (const auto& spec : run.cluster.nodes)
    shortest_step_time = std::min(shortest_step_time, spec.machine.step_time);
  // Not zero, or an attacker whose pushes are all rejected would keep the clock from moving.
  const auto rushed_step_time = std::max(duration(1), shortest_step_time / 20);
  for (const auto& spec : run.cluster.nodes) {
    for (const auto who : members_of(spec)) {
      if (who.kind == role::server)
        continue;
      auto machine = spec.machine;
      if (adversary_->rushing().contains(who))
        machine.step_time = rushed_step_time;
      add_trainer(who, machine);
    }
  }
  actors_.start();
}

caf::actor simulation::add_trainer(member who, const config::simulated_machine& machine) {
  const auto computer = std::make_shared<simulated_trainer>(clock_, model_, who.rank, machine,
                                                            network_->costs().of_batch(), seed_);
  auto actor = actors_.add_trainer(who, where_.kernels, computer);
  computer->serve(actor);
  return actor;
}

void simulation::replace(const config::node& gone, const config::node& next, bool is_sudden) {
  const auto old = members_of(gone).front();
  const auto fresh = members_of(next).front();
  invariant(!addresses_->holds(fresh), "no name is given twice");
  if (!is_sudden)
    caf::anon_send(actors_.find(old), halt{{run_status::interrupted, "its machine is going away"}});
  // The farewell must be on its way before the links go to the newcomer.
  clock_.after({}, [this, old, fresh, machine = next.machine] {
    actors_.remove(old);
    network_->replace(old, fresh);
    caf::anon_send(add_trainer(fresh, machine), tick{});
  });
}

void simulation::deliver(packet message) {
  adversary_->overhear(message);
  if (interceptor_) {
    interceptor_(std::move(message));
    return;
  }
  auto outline = message;
  for_each_tensor(outline, [](tensor& values) { values = {}; });
  std::vector<char> bytes;
  encode(outline, bytes);
  trace_.add(std::bit_cast<std::array<char, sizeof(duration)>>(clock_.now()));
  trace_.add(bytes);
  hand_over(std::move(message));
}

} // namespace starling
