#include <fmt/format.h>

#include <starling/kernels/cuda/backend.hpp>
#include <starling/kernels/tensor.hpp>
#include <starling/runtime/node/workload/placement.hpp>

namespace starling {
namespace {

using wish = config::device_request::kind;

/// Empty if `user` can use the GPU.
std::string try_gpu(std::string_view user, const visible_gpus& gpus, device gpu, wish wanted) {
  const auto obstacle = gpus.obstacle(gpu);
  if (obstacle.empty())
    return {};
  auto reason = fmt::format("{} cannot use {}: {}", user, to_string(gpu), obstacle);
  if (wanted == wish::cuda)
    throw std::runtime_error(reason + R"(; use device = "auto" or "cpu")");
  return reason;
}

placement place_kernels(device modules, const visible_gpus& kernels, device gpu, wish wanted) {
  auto reason = try_gpu("Starling's kernels", kernels, gpu, wanted);
  const auto where = reason.empty() ? gpu : device{};
  return {.modules = modules, .kernels = where, .reason = std::move(reason)};
}

} // namespace

placement place(const config::device_request& request, const visible_gpus& kernels,
                const std::optional<visible_gpus>& pytorch) {
  const int count = pytorch && pytorch->count > 0 ? pytorch->count : kernels.count;
  if (request.wanted == wish::cpu || (request.wanted == wish::automatic && count == 0))
    return {};
  const device gpu{.gpu = request.wanted == wish::cuda ? request.gpu : request.gpu % count};
  if (!pytorch)
    return place_kernels({}, kernels, gpu, request.wanted);
  // With the model on the CPU, the kernels would gain less on a GPU than the copies cost.
  if (auto reason = try_gpu("PyTorch", *pytorch, gpu, request.wanted); !reason.empty())
    return {.reason = std::move(reason)};
  return place_kernels(gpu, kernels, gpu, request.wanted);
}

placement place_beside(device model, const config::device_request& request,
                       const visible_gpus& kernels, const visible_gpus& pytorch) {
  const bool is_elsewhere =
      request.wanted == wish::cuda && (request.is_numbered || !model.is_cuda());
  const auto gpu = is_elsewhere ? device{.gpu = request.gpu} : model;
  if (request.wanted == wish::cpu || !gpu.is_cuda())
    return {.modules = model};
  if (gpu != model) // The application is lent tensors that are there.
    try_gpu("PyTorch", pytorch, gpu, request.wanted);
  return place_kernels(model, kernels, gpu, request.wanted);
}

visible_gpus gpus_of_kernels() {
  return {.count = kernels::cuda::device_count(), .obstacle = kernels::cuda::obstacle};
}

} // namespace starling
