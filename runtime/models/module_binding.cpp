#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include <starling/runtime/models/module_binding.hpp>

namespace starling {
namespace {

/// Calls `copy(part, slice)` with each part and the stretch of `flat` that mirrors it.
template <class Copy>
void pair_up(const std::vector<at::Tensor>& parts, tensor flat, Copy copy) {
  const c10::NoGradGuard outside_the_graph;
  const auto options = at::TensorOptions(to_torch(flat.where()))
                           .dtype(flat.type() == dtype::float32 ? at::kFloat : at::kLong);
  char* next = flat.mutable_data<char>();
  for (const auto& part : parts) {
    const auto slice = at::from_blob(next, part.sizes(), options);
    copy(part, slice);
    next += slice.nbytes();
  }
}

} // namespace

void module_binding::add(const std::string& name, const at::Tensor& values, storage home) {
  layout_.push_back({.name = name, .shape = values.sizes().vec(), .home = home});
  bound_[static_cast<size_t>(home)].push_back(values);
}

void module_binding::load(const weights& model) {
  for (const auto home : {storage::parameters, storage::real_buffers, storage::integer_buffers})
    pair_up(of(home), flat_tensor(model, home),
            [](const at::Tensor& part, const at::Tensor& slice) { part.copy_(slice); });
}

void module_binding::clear_counters() {
  for (const auto& counter : of(storage::integer_buffers))
    counter.zero_();
}

buffer_set module_binding::buffers() const {
  return {.reals = flatten(of(storage::real_buffers), {}),
          .integers = flatten(of(storage::integer_buffers), {}, dtype::int64)};
}

tensor module_binding::flatten(const std::vector<at::Tensor>& parts, device where, dtype type) {
  size_t size = 0;
  for (const auto& part : parts)
    size += static_cast<size_t>(part.numel());
  auto flat = tensor::uninitialized(size, where, type);
  pair_up(parts, flat, [](const at::Tensor& part, const at::Tensor& slice) { slice.copy_(part); });
  return flat;
}

at::Device to_torch(device where) {
  return where.is_cuda() ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(where.gpu))
                         : at::Device(at::kCPU);
}

} // namespace starling
