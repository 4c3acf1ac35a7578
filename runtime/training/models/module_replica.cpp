#include <ATen/ops/from_blob.h>

#include <starling/config/error.hpp>
#include <starling/runtime/training/models/module_binding.hpp>
#include <starling/runtime/training/models/module_replica.hpp>

namespace starling {

module_replica::module_replica(const torch::nn::Module& model) {
  try {
    binding_ = std::make_shared<module_binding>(model);
  } catch (const std::runtime_error& flaw) {
    throw config::error(flaw.what());
  }
  if (binding_->parameters().empty())
    throw config::error("the model has nothing to train; register its parameters");
}

std::string module_replica::description() const {
  return binding_->description();
}

std::vector<frozen_tensor> module_replica::frozen() const {
  std::vector<frozen_tensor> all;
  std::map<const void*, size_t> indices; // A tied tensor has one entry, with all its names.
  for (const auto& item : binding_->frozen()) {
    const auto& values = item.second;
    const auto [found, is_new] = indices.emplace(values.unsafeGetTensorImpl(), all.size());
    if (is_new)
      all.push_back({.shape = values.sizes().vec(),
                     .type = std::string(c10::getDtypeNames(values.scalar_type()).first),
                     .load = [values](std::span<char> bytes) {
                       values.copy_(
                           at::from_blob(bytes.data(), values.sizes(), values.scalar_type()));
                     }});
    all[found->second].names.push_back(item.first);
  }
  return all;
}

device module_replica::where() const {
  return from_torch(binding_->parameters().front().device());
}

weights module_replica::values() const {
  return binding_->values();
}

buffer_state module_replica::buffers() const {
  return binding_->buffers();
}

contribution module_replica::gradient(device target) const {
  std::vector<at::Tensor> gradients(binding_->parameters().size());
  std::ranges::transform(binding_->parameters(), gradients.begin(),
                         [](const at::Tensor& own) { return own.grad(); });
  if (std::ranges::none_of(gradients, [](const at::Tensor& own) { return own.defined(); }))
    throw config::error("no parameter has a gradient; call backward() before step()");
  return binding_->flat_gradient(gradients, target);
}

void module_replica::zero_grad() {
  for (const auto& own : binding_->parameters())
    own.mutable_grad().reset();
}

void module_replica::load(const weights& model) {
  binding_->load(model);
}

} // namespace starling
