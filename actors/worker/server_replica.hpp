#pragma once

#include <starling/actors/algorithms/optimizers/server_step.hpp>
#include <starling/actors/protocol/exchange_messages.hpp>

namespace starling {

/// A worker's copy of the server's model and optimizer. A worker that has put the aggregate
/// together takes the server's step itself, to the bit, and so needs no model from the server.
class server_replica {
public:
  /// The settings must outlive it.
  server_replica(const training_settings& settings, const tensor& parameters,
                 const saved_state& optimizer)
      : settings_(settings),
        codecs_(settings.compressed, parameters.size()),
        optimizer_(settings.make_rule()->make_optimizer(settings.optimizer)),
        parameters_(parameters) {
    optimizer_->restore(optimizer, parameters);
  }

  /// Returns the new parameters.
  const tensor& step(const tensor& gradient, const staged_step& order) {
    const aggregate merged{.gradient = gradient.to(parameters_.where()),
                           .how = step_settings::decode(order.settings, settings_.parts).value()};
    return parameters_ =
               server_step(*optimizer_, settings_, codecs_, parameters_, merged, order.lr).value();
  }

private:
  const training_settings& settings_;
  compression codecs_;
  std::unique_ptr<optimizer> optimizer_;
  tensor parameters_;
};

} // namespace starling
