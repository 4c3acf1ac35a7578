// A pipeline whose steps are taken at the replicas.

#include <utility>

#include <starling/actors/server/pipeline.hpp>

namespace starling {

decoded pipeline::direction_of(const aggregate& result) {
  const auto where = open().model.parameters.where();
  const decoded plain{.dense = result.gradient, .sparse = result.sparse};
  const auto& clip = settings_.optimizer.clip;
  const float factor = clip ? codecs().clip_factor(plain.to_dense(where), *clip) : 1;
  if (!settings_.compressed.keys.selects_at_server())
    return factor == 1 ? plain : decoded{.dense = kernels::scaled(factor, plain.to_dense(where))};
  const kernels::segment whole{.size = trained_size_};
  const auto stepped = open().stepper->step({.theta = tensor::zeros(trained_size_, where),
                                             .gradient = result.gradient,
                                             .segments = {&whole, 1},
                                             .lr = 1,
                                             .gradient_factor = factor});
  return stepped ? decoded{.sparse = open().stepper->chosen()} : decoded{outcome::non_finite};
}

weights pipeline::commit(const aggregate& result) {
  weights encoded{.buffers = result.buffers};
  if (settings_.exchange.has_fragments) // Its owners have encoded it, and the workers clip it.
    encoded.parameters = result.gradient;
  else if (const auto direction =
               result.is_lost() ? decoded{outcome::non_finite} : direction_of(result);
           direction.result == outcome::accepted)
    encoded.parameters = encoder_.encode(direction, codecs(), open().model.parameters.where());
  if (encoded.parameters.empty()) {
    apply({});
    return {};
  }
  // As under DDP, all take the buffers of the lowest rank.
  for (bool is_first = !aggregation().is_on(); const auto& row : rows_by_rank()) {
    if (!row.is_finite())
      continue;
    credit(row);
    if (std::exchange(is_first, false))
      encoded.buffers = row.buffers;
  }
  begin_round(round_ + 1);
  lost_rounds_ = 0;
  return encoded;
}

void pipeline::keep(weights values, int64_t step, int64_t examples) {
  values.parameters = values.parameters.to(open().model.parameters.where());
  set_model(std::move(values));
  version_ = step;
  examples_ = examples;
}

void pipeline::go_back() {
  begin_round(round_ + 1);
  progress_ = 0;
  reshape({});
}

bool pipeline::reshape(const std::vector<int64_t>& added_sizes) {
  size_t added = 0;
  for (const int64_t size : added_sizes) {
    if (size < 0 || static_cast<size_t>(size) > settings_.frozen_values - added)
      return false;
    added += static_cast<size_t>(size);
  }
  added_sizes_ = added_sizes;
  trained_size_ = model().parameters.size() + added;
  auto grown = settings_;
  grown.compressed = settings_.compressed.with(added_sizes);
  for (const int64_t size : added_sizes)
    grown.parts.tensors.push_back({.size = static_cast<size_t>(size)});
  const auto kept = model();
  open() = make_stages(std::move(grown), trained_size_);
  set_model(kept);
  encoder_ = {};
  for (const auto& row : rows_.all()) {
    unseat(row.worker);
    seat({.worker = row.worker});
  }
  return true;
}

} // namespace starling
