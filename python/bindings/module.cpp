// The module starling._core, and the flat tensors that it shares with PyTorch through DLPack.

#include "bindings.hpp"
#include <dlpack/dlpack.h>

#include <starling/config/error.hpp>

namespace starling {
namespace {

constexpr auto capsule_name = "dltensor"; // PyTorch renames a capsule when it takes it over.

/// Keeps a tensor's memory out of the pool for as long as PyTorch has a view of it.
struct loan {
  tensor values;
  int64_t size = 0;
  DLManagedTensor view{.dl_tensor = {.device = {kDLCPU, 0}}};
};

void end_unclaimed_loan(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, capsule_name) == 0)
    return;
  auto* view = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, capsule_name));
  view->deleter(view);
}

DLDataType type_to_lend(dtype type) {
  const auto bits = static_cast<uint8_t>(8 * size_of(type));
  if (type == dtype::float32)
    return {kDLFloat, bits, 1};
  return {type == dtype::int64 ? kDLInt : kDLUInt, bits, 1};
}

py::capsule lend(const tensor& values) {
  auto* lent = new loan{values, std::ssize(values)};
  const auto where = values.where();
  lent->view = {
      .dl_tensor = {.data = lent->values.mutable_data<void>(),
                    .device = where.is_cuda() ? DLDevice{kDLCUDA, where.gpu} : DLDevice{kDLCPU, 0},
                    .ndim = 1,
                    .dtype = type_to_lend(values.type()),
                    .shape = &lent->size},
      .manager_ctx = lent,
      .deleter = [](DLManagedTensor* self) { delete static_cast<loan*>(self->manager_ctx); }};
  return py::capsule(&lent->view, capsule_name, end_unclaimed_loan);
}

void bind_tensors(py::module_& module) {
  py::class_<tensor>(module, "Flat")
      .def(py::init([](size_t size, bool is_integer, std::optional<int> gpu) {
        return tensor::uninitialized(size, device_at(gpu),
                                     is_integer ? dtype::int64 : dtype::float32);
      }))
      .def_static("of_bytes",
                  [](size_t size) { return tensor::uninitialized(size, {}, dtype::uint8); })
      .def("__len__", &tensor::size)
      .def("lend", lend);
}

void translate_mistake(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const config::error& mistake) {
    py::set_error(py::module_::import("starling._errors").attr("SetupError"),
                  py::bytes(mistake.what()).attr("decode")("utf-8", "replace"));
  }
}

} // namespace
} // namespace starling

PYBIND11_MODULE(_core, module) { // NOLINT: none of what it expands to is ours.
  pybind11::register_local_exception_translator(starling::translate_mistake);
  starling::bind_tensors(module);
  starling::bind_loop(module);
  starling::bind_experiments(module);
  starling::bind_extensions(module);
}
