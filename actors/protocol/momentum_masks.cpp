#include <starling/actors/protocol/momentum_masks.hpp>

namespace starling {
namespace {

/// For each index, how many of the masks have it.
sparse_vector tally(std::vector<sparse_vector> masks) {
  std::vector<kernels::sparse_term> terms;
  for (auto& mask : masks) {
    std::ranges::fill(mask.values, 1.0F);
    terms.push_back({.factor = 1, .entries = &mask});
  }
  return terms.empty() ? sparse_vector{} : kernels::weighted_sum(terms);
}

} // namespace

void pending_masks::attach_to(model& message) const {
  if (by_step_.empty())
    return;
  std::vector<sparse_vector> masks;
  masks.reserve(by_step_.size());
  for (const auto& [step, chosen] : by_step_)
    masks.push_back(*chosen);
  // Only the indices matter, so the values take the type with the fewest bits.
  message.mask = encode_sparse(tally(std::move(masks)), {.type = kernels::number_type::sign});
  message.mask_step = by_step_.rbegin()->first;
}

void pending_masks::save(saved_state& out, const std::string& prefix) const {
  std::vector<int64_t> steps;
  for (const auto& [step, chosen] : by_step_) {
    steps.push_back(step);
    out.share(prefix + "mask." + std::to_string(step), encode_sparse(*chosen, {}));
  }
  out.put(prefix + "masks", steps);
}

void pending_masks::restore(const saved_state& in, const std::string& prefix, size_t size) {
  for (const int64_t step : in.counts(prefix + "masks"))
    add(step, saved_sparse(in, prefix + "mask." + std::to_string(step), size));
}

std::vector<uint32_t> agreed_mask(std::span<const model> offers, int64_t version, size_t size,
                                  int faulty) {
  std::vector<sparse_vector> masks;
  for (const auto& offer : offers)
    if (const auto mask = decode_sparse(offer.mask, size, size).sparse;
        mask && offer.mask_step > version)
      masks.push_back(*mask);
  const auto votes = tally(std::move(masks));
  std::vector<uint32_t> indices;
  for (size_t place = 0; place < votes.indices.size(); ++place)
    if (votes.values[place] > static_cast<float>(faulty))
      indices.push_back(votes.indices[place]);
  return indices;
}

} // namespace starling
