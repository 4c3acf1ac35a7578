#pragma once

#include <starling/runtime/node/workload/dataset.hpp>
#include <starling/test/fuzz/inputs.hpp>

namespace starling::fuzz {

/// What training takes for granted, whichever files the data came from.
inline void check_dataset(const dataset& data) {
  for (const auto* set : {&data.train, &data.test}) {
    const auto values = std::visit([](const auto& all) { return std::ssize(all); }, set->inputs);
    invariant(values > 0 && values == set->size() * data.features(), "each target has an input");
    const auto [least, most] = std::ranges::minmax(set->targets);
    invariant(data.classes == 0 || (least >= 0 && most < static_cast<float>(data.classes)),
              "each label is one of the classes");
    std::vector<float> inputs(static_cast<size_t>(data.features()));
    float wanted = 0;
    data.gather(*set, std::array{set->size() - 1}, inputs.data(), &wanted);
    invariant(are_finite(inputs) && are_finite(set->targets), "a batch is finite");
  }
}

} // namespace starling::fuzz
