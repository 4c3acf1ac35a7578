#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>
#include <torch/nn/modules/batchnorm.h>
#include <zlib.h>

#include <starling/actors/algorithms/aggregation/rows.hpp>
#include <starling/kernels/cuda/backend.hpp>
#include <starling/runtime/training/models/module_binding.hpp>

namespace starling {
namespace {

/// Views of `flat`, one after the other, in the shapes of `parts`.
std::vector<at::Tensor> views_of(tensor flat, const std::vector<at::Tensor>& parts) {
  const auto options = at::TensorOptions(to_torch(flat.where()))
                           .dtype(flat.type() == dtype::float32 ? at::kFloat : at::kLong);
  std::vector<at::Tensor> pieces;
  pieces.reserve(parts.size());
  for (char* next = flat.mutable_data<char>(); const auto& part : parts)
    next += pieces.emplace_back(at::from_blob(next, part.sizes(), options)).nbytes();
  return pieces;
}

/// Has `use` work on the `views_of` a tensor. On a GPU, LibTorch's current stream first waits for
/// Starling's, and Starling's then waits for all that `use` has queued.
template <class Use>
void lend_views(const tensor& flat, const std::vector<at::Tensor>& parts, const Use& use) {
  const c10::NoGradGuard outside_the_graph;
  const device where = flat.where();
  if (!where.is_cuda()) {
    use(views_of(flat, parts));
    return;
  }
  const auto stream = reinterpret_cast<uintptr_t>(
      c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(to_torch(where)).native_handle());
  kernels::cuda::make_wait(where, stream);
  use(views_of(flat, parts));
  kernels::cuda::wait_for(where, stream);
}

/// Unless a model is on a GPU, LibTorch may be unable to reach one, so values go through the host.
bool reaches_gpus(const std::vector<at::Tensor>& parts) {
  return std::ranges::any_of(parts, [](const at::Tensor& part) { return part.is_cuda(); });
}

/// Joins `parts`, which have the shapes of `like`. An undefined part gives zeros.
tensor flatten(const std::vector<at::Tensor>& parts, const std::vector<at::Tensor>& like,
               device where = {}, dtype type = dtype::float32) {
  size_t size = 0;
  for (const auto& part : like)
    size += static_cast<size_t>(part.numel());
  const auto flat = tensor::uninitialized(size, reaches_gpus(like) ? where : device{}, type);
  lend_views(flat, like, [&](const std::vector<at::Tensor>& pieces) {
    for (auto part = parts.begin(); const auto& piece : pieces) {
      if (part->defined())
        piece.copy_(part->is_sparse() ? part->to_dense() : *part);
      else
        piece.zero_();
      ++part;
    }
  });
  return flat.to(where);
}

std::string type_name_of(const at::Tensor& values) {
  return std::string(c10::getDtypeNames(values.scalar_type()).first);
}

template <class... Norms>
std::optional<double> momentum_of(const torch::nn::Module& part) {
  std::optional<double> found;
  const auto look = [&](const auto* norm) {
    if (norm != nullptr)
      found = norm->options.momentum().value_or(0);
  };
  (look(dynamic_cast<const Norms*>(&part)), ...);
  return found;
}

} // namespace

module_binding::module_binding(const torch::nn::Module& model) {
  namespace nn = torch::nn;
  for (const auto& item : model.named_parameters())
    add_parameter(item.key(), item.value());
  for (const auto& item : model.named_buffers())
    add_buffer(item.key(), item.value());
  for (const auto& item : model.named_modules({}, false))
    if (const auto share =
            momentum_of<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl>(
                *item.value()))
      set_momentum(item.key() + ".", *share);
}

void module_binding::add_parameter(const std::string& name, const at::Tensor& values) {
  if (values.requires_grad())
    add(name, values, storage::parameters);
  else
    frozen_.emplace_back(name, values);
}

void module_binding::add_buffer(const std::string& name, const at::Tensor& values) {
  add(name, values, values.is_floating_point() ? storage::real_buffers : storage::integer_buffers);
}

void module_binding::add(const std::string& name, const at::Tensor& values, storage home) {
  const auto* type = element_type::named(type_name_of(values));
  if (type == nullptr || values.layout() != at::kStrided)
    throw std::runtime_error(
        fmt::format("the tensor {} is {}; make it a dense one of float32, bfloat16 or float16",
                    name, type == nullptr ? type_name_of(values) : "sparse"));
  if (const auto [place, is_new] = places_.emplace(values.unsafeGetTensorImpl(), layout_.size());
      !is_new) {
    layout_[place->second].aliases.push_back(name);
    return;
  }
  if (!values.isfinite().all().item<bool>())
    throw std::runtime_error(
        fmt::format("the tensor {} has values that are not finite; mend them or, for a mask, use "
                    "bool or finfo.min",
                    name));
  layout_.push_back({.name = name, .shape = values.sizes().vec(), .home = home, .type = type});
  bound_[static_cast<size_t>(home)].push_back(values);
}

std::string module_binding::description() const {
  using nlohmann::ordered_json;
  ordered_json all{{"tensors", ordered_json::array()},
                   {"frozen", ordered_json::object()},
                   {"optimizer", nullptr}};
  for (const auto& item : layout_) {
    auto& next = all["tensors"].emplace_back(ordered_json{{"name", item.name},
                                                          {"aliases", item.aliases},
                                                          {"shape", item.shape},
                                                          {"dtype", item.type->name}});
    if (item.home == storage::parameters)
      next["group"] = 0;
  }
  for (const auto& [name, values] : frozen_) {
    const auto plain = values.cpu().contiguous();
    all["frozen"][name] = fmt::format(
        "{}[{}] of checksum {:08x}", type_name_of(values), fmt::join(values.sizes(), ", "),
        crc32_z(0, static_cast<const Bytef*>(plain.const_data_ptr()), plain.nbytes()));
  }
  return all.dump();
}

weights module_binding::values() const {
  return {flatten(parameters(), parameters()), buffers().values};
}

buffer_state module_binding::buffers() const {
  const auto& reals = of(storage::real_buffers);
  const auto& integers = of(storage::integer_buffers);
  return {{flatten(reals, reals), flatten(integers, integers, {}, dtype::int64)}, momenta_};
}

void module_binding::load(const weights& model, storage home) {
  const tensor& flat = flat_tensor(model, home);
  lend_views(reaches_gpus(of(home)) ? flat : flat.to({}), of(home),
             [&](const std::vector<at::Tensor>& pieces) {
               for (auto part = of(home).begin(); const auto& piece : pieces) {
                 part->copy_(part->scalar_type() == at::kBool ? piece.gt(0) : piece);
                 ++part;
               }
             });
}

void module_binding::load(const weights& model) {
  for (const auto home : {storage::parameters, storage::real_buffers, storage::integer_buffers})
    load(model, home);
}

void module_binding::borrow(const weights& model) {
  for (auto part = parameters().begin();
       const auto& piece : views_of(model.parameters.shared_on_host(), parameters())) {
    part->set_data(piece.to(part->device()));
    ++part;
  }
  load(model, storage::real_buffers);
  load(model, storage::integer_buffers);
}

contribution module_binding::flat_gradient(const std::vector<at::Tensor>& gradients,
                                           device where) const {
  contribution result{.gradient = flatten(gradients, parameters(), where)};
  for (size_t index = 0; index < gradients.size(); ++index)
    if (!gradients[index].defined())
      result.how.unused.push_back(static_cast<int64_t>(index));
  return result;
}

contribution module_binding::contribution_of(const std::vector<at::Tensor>& gradients,
                                             const buffer_set& loaded, device where,
                                             bool may_be_stale) const {
  auto result = flat_gradient(gradients, where);
  result.buffers = buffer_changes(layout_, loaded, buffers(), buffer_momentum(1), may_be_stale);
  return result;
}

tensor flat_copy(const at::Tensor& values, device where) {
  return flatten({values}, {values}, where);
}

at::Device to_torch(device where) {
  return where.is_cuda() ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(where.gpu))
                         : at::Device(at::kCPU);
}

device from_torch(at::Device where) {
  return where.is_cuda() ? device{.gpu = where.index()} : device{};
}

} // namespace starling
