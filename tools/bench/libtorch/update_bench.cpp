#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>

#include <starling/actors/server/pipeline.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/vector_math.hpp>
#include <starling/runtime/node/plan/plan.hpp>
#include <starling/runtime/training/libtorch_backend.hpp>
#include <starling/runtime/training/models/module_binding.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {

contender server_step(const options& given, device where, std::string name,
                      const std::vector<std::string>& assignments) {
  config::document file(R"(run.steps = 1000
                           model.kind = "synthetic"
                           protocol.kind = "async"
                           node = [{ name = "bench", servers = 1, workers = 1 }])",
                        "bench");
  file.set("model.parameters=" + std::to_string(given.parameters));
  for (const auto& assignment : assignments)
    file.set(assignment);
  const auto run = make_plan(std::move(file), libtorch_backend);
  const auto start = make_learner(run.task)->initial_weights().parameters.to(where);
  const auto server = std::make_shared<pipeline>(run.training, weights{.parameters = start});
  return {.name = std::move(name), .work = [server, gradient = kernels::scaled(0.5F, start)] {
            const weights held_by_a_worker = server->model();
            server->judge({.head = {.from = member::worker(0)},
                           .seq = server->seq_due(0),
                           .version = std::max<int64_t>(0, server->version() - 3),
                           .gradient = gradient},
                          1);
            invariant(server->advance(1).has_value(), "each push makes an update");
          }};
}

std::vector<timing> time_updates(const options& given) {
  const auto where = device_for(given);
  const auto x = at::ones({given.parameters}, to_torch(where));
  const auto y = at::ones({given.parameters}, to_torch(where));
  const auto axpy = [&] {
    y.add_(x, -0.01);
    (void)y[0].item(); // Waits for a GPU, as a server step does.
  };
  return race(
      {{.name = "PyTorch's axpy, in place", .work = axpy},
       server_step(given, where, "sa_asgd step, sgd", {}),
       server_step(given, where, "sa_asgd step, sgd with momentum", {"optimizer.momentum=0.9"}),
       server_step(given, where, "sa_asgd step, adamw", {"optimizer.kind=adamw"}),
       server_step(given, where, "dasgd step", {"staleness.rule=dasgd"})});
}

} // namespace starling::bench
