#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>

#include <starling/kernels/cpu/blocks.hpp>
#include <starling/kernels/cpu/selection.hpp>
#include <starling/kernels/cpu/top_k.hpp>
#include <starling/kernels/cuda/sparse.hpp>
#include <starling/kernels/invariant.hpp>
#include <starling/kernels/sparse.hpp>
#include <starling/kernels/vector_math.hpp>

namespace starling::kernels {
namespace {

void check_indexable(const tensor& values) {
  invariant(values.size() <= std::numeric_limits<uint32_t>::max(), "an index fits in 32 bits");
}

void check_within(const tensor& target, std::span<const uint32_t> indices) {
  invariant(std::ranges::is_sorted(indices) && (indices.empty() || indices.back() < target.size()),
            "the indices rise, and lie within the tensor");
}

void check_within(const tensor& target, const sparse_vector& entries) {
  invariant(entries.size == target.size() && entries.values.size() == entries.indices.size(),
            "the entries are those of such a tensor");
  check_within(target, entries.indices);
}

/// The places in `indices` of those from `first` up to `last`. Each entry is a cache miss, so it is
/// worth sharing them out among threads, block by block of the dense tensor.
std::pair<size_t, size_t> places_within(std::span<const uint32_t> indices, size_t first,
                                        size_t last) {
  return {std::ranges::lower_bound(indices, first) - indices.begin(),
          std::ranges::lower_bound(indices, last) - indices.begin()};
}

/// With a `base`, each block is first copied from there, and is then still in the cache.
bool add_on_cpu(float* values, const float* base, float factor, const sparse_vector& entries) {
  std::atomic<bool> finite = true;
  cpu::for_each_block(entries.size, [&](size_t first, size_t last) {
    if (base != nullptr)
      std::memcpy(values + first, base + first, (last - first) * sizeof(float));
    for (auto [i, end] = places_within(entries.indices, first, last); i < end; ++i) {
      float& sum = values[entries.indices[i]];
      sum += factor * entries.values[i];
      if (!std::isfinite(sum))
        finite = false;
    }
  });
  return finite;
}

sparse_vector entries_of(cuda::selection chosen, size_t size) {
  return {.size = size, .indices = std::move(chosen.indices), .values = std::move(chosen.values)};
}

struct product {
  uint32_t index;
  float value;
};

/// Each factor·value, by index, and for one index in the order of the terms.
std::vector<product> products_of(std::span<const sparse_term> terms) {
  if (terms.size() == 1) {
    const auto& [factor, entries] = terms[0];
    std::vector<product> products(entries->indices.size());
    for (size_t i = 0; i < products.size(); ++i)
      products[i] = {.index = entries->indices[i], .value = factor * entries->values[i]};
    return products;
  }
  const auto early = products_of(terms.first(terms.size() / 2));
  const auto late = products_of(terms.subspan(terms.size() / 2));
  std::vector<product> products(early.size() + late.size());
  std::ranges::merge(early, late, products.begin(), {}, &product::index, &product::index);
  return products;
}

} // namespace

std::optional<sparse_vector> top_k(const tensor& values, size_t k) {
  check_indexable(values);
  k = std::min(k, values.size());
  if (k == 0)
    return all_finite(values) ? std::optional(sparse_vector{.size = values.size()}) : std::nullopt;
  auto top =
      values.where().is_cuda()
          ? entries_of(cuda::top_k(values.data(), values.size(), k, values.where()), values.size())
          : cpu::top_k(values.values(), k);
  // What is not finite ranks above all else, so it cannot hide among the other values.
  if (!std::ranges::all_of(top.values, [](float value) { return std::isfinite(value); }))
    return std::nullopt;
  return top;
}

chunk_tops top_k_of_chunks(const tensor& values, std::span<const chunk> chunks) {
  if (chunks.empty())
    return {};
  const auto& last = chunks.back();
  invariant(last.index_of(last.size() - 1) < values.size(), "the chunks lie within the tensor");
  const size_t count = last.first_result + last.k;
  chunk_tops tops{std::vector<uint16_t>(count), std::vector<float>(count)};
  if (values.where().is_cuda())
    cuda::top_k_of_chunks(values.data(), {chunks.begin(), chunks.end()}, tops.places.data(),
                          tops.values.data(), values.where());
  else
    cpu::top_k_of_chunks(values.values(), chunks, tops);
  return tops;
}

std::optional<sparse_vector> changes(const tensor& before, const tensor& after, size_t count_max) {
  check_indexable(after);
  invariant(before.size() == after.size() && before.where() == after.where(),
            "the tensors to compare are alike");
  if (!after.where().is_cuda())
    return cpu::changes(before.values(), after.values(), count_max);
  auto changed = cuda::changes(before.data(), after.data(), after.size(), count_max, after.where());
  if (!changed)
    return std::nullopt;
  return entries_of(std::move(*changed), after.size());
}

void assign(tensor& target, const sparse_vector& entries) {
  check_within(target, entries);
  float* values = target.mutable_data();
  if (target.where().is_cuda())
    cuda::assign(values, entries.indices, entries.values, target.where());
  else
    for (size_t i = 0; i < entries.indices.size(); ++i)
      values[entries.indices[i]] = entries.values[i];
}

bool add(tensor& target, float factor, const sparse_vector& entries) {
  check_within(target, entries);
  float* values = target.mutable_data();
  if (target.where().is_cuda())
    return cuda::add(values, factor, entries.indices, entries.values, target.where());
  return add_on_cpu(values, nullptr, factor, entries);
}

std::optional<tensor> plus(const tensor& base, float factor, const sparse_vector& entries) {
  check_within(base, entries);
  const bool is_cuda = base.where().is_cuda();
  auto sum = is_cuda ? scaled(1, base) : tensor::uninitialized(base.size());
  const bool finite = is_cuda ? add(sum, factor, entries)
                              : add_on_cpu(sum.mutable_data(), base.data(), factor, entries);
  return finite ? std::optional(sum) : std::nullopt;
}

void clear(tensor& target, std::span<const uint32_t> indices) {
  check_within(target, indices);
  float* values = target.mutable_data();
  if (target.where().is_cuda())
    cuda::assign(values, {indices.begin(), indices.end()}, std::vector<float>(indices.size()),
                 target.where());
  else
    cpu::for_each_block(target.size(), [&](size_t first, size_t last) {
      for (auto [i, end] = places_within(indices, first, last); i < end; ++i)
        values[indices[i]] = 0;
    });
}

tensor to_dense(const sparse_vector& entries, device where) {
  auto dense = tensor::zeros(entries.size, where);
  assign(dense, entries);
  return dense;
}

sparse_vector weighted_sum(std::span<const sparse_term> terms) {
  invariant(!terms.empty(), "a sum has a term");
  sparse_vector sum{.size = terms[0].entries->size};
  for (const auto& next : terms)
    invariant(next.entries->size == sum.size, "the terms of a sum are alike");
  for (const auto [index, value] : products_of(terms)) {
    if (!sum.indices.empty() && sum.indices.back() == index) {
      sum.values.back() += value;
    } else {
      sum.indices.push_back(index);
      sum.values.push_back(value);
    }
  }
  return sum;
}

} // namespace starling::kernels
