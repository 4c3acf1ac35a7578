#include <fmt/format.h>

#include <starling/join.hpp>
#include <starling/runtime/api/source.hpp>
#include <starling/runtime/node/loop/loop_driver.hpp>
#include <starling/runtime/storage/checkpoints/script_check.hpp>
#include <starling/runtime/system/log.hpp>
#include <starling/runtime/training/models/devices.hpp>
#include <starling/runtime/training/models/module_replica.hpp>

namespace starling {
namespace {

loop_host::request request_for(const cluster_source& cluster, std::optional<std::string> name,
                               const module_replica& model) {
  auto options = options_of(cluster);
  options.name = std::move(name);
  options.script = digests_of_this_program();
  return {.options = std::move(options), .first = model.values(), .model_device = model.where()};
}

} // namespace

class participant::state {
public:
  state(const cluster_source& cluster, const torch::nn::Module& model,
        std::optional<std::string> name)
      : replica(model),
        driver(request_for(cluster, std::move(name), replica),
               {.frozen = replica.frozen(), .describe = [this] { return replica.description(); }}) {
    receive();
    if (const auto threads = driver.terms().threads)
      configure_libtorch(static_cast<int>(*threads));
  }

  /// Loads the next weights to train on, or the run's result.
  void receive() {
    replica.zero_grad();
    const auto load = [this](const weights& values) { replica.load(values); };
    if (driver.receive({.begin = load, .finish = load}))
      return;
    const auto& [end, is_mistake] = driver.result();
    if (is_mistake)
      throw setup_error(end.reason);
    if (end.status != run_status::finished)
      throw run_error(end.reason_or_status());
  }

  module_replica replica;
  loop_driver driver;
};

participant::participant(std::unique_ptr<state> own) : state_(std::move(own)) {}

participant::participant(participant&&) noexcept = default;

participant::~participant() {
  try {
    if (state_ && std::uncaught_exceptions() > 0) {
      state_->driver.fail("its loop has thrown", true);
      state_->driver.wait_until_stopped();
    } else if (state_) {
      close();
    }
  } catch (const std::exception& failure) {
    logger().error("{}", failure.what());
  }
}

int participant::rank() const {
  return state_->driver.hosted().rank;
}

int participant::world_size() const {
  return state_->driver.terms().trainers;
}

bool participant::running() const {
  return state_->driver.is_training();
}

int64_t participant::steps() const {
  return state_->driver.step();
}

int64_t participant::batches() const {
  return state_->driver.so_far().batches;
}

bool participant::step(double loss, int64_t examples) {
  if (examples < 0 || examples > INT32_MAX)
    throw setup_error(fmt::format("examples is {}; give the size of the batch, or 0", examples));
  if (!running())
    return false;
  auto& driver = state_->driver;
  auto result =
      with_setup_errors([&] { return state_->replica.gradient(driver.hosted().kernels); });
  result.examples = examples;
  result.loss = loss;
  driver.count_batch();
  driver.submit(std::move(result), state_->replica.buffers());
  state_->receive();
  return running();
}

void participant::log(const std::map<std::string, double>& metrics) const {
  with_setup_errors([&] { state_->driver.log({metrics.begin(), metrics.end()}); });
}

void participant::close() {
  if (!running())
    return;
  state_->driver.retire();
  state_->receive();
}

participant join(const cluster_source& cluster, torch::nn::Module& model,
                 std::optional<std::string> node) {
  return participant(with_setup_errors(
      [&] { return std::make_unique<participant::state>(cluster, model, std::move(node)); }));
}

} // namespace starling
