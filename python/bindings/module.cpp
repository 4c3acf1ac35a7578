// starling._core, with `loop_host` as Python sees it.

#include "bindings.hpp"
#include <ATen/dlpack.h>

#include <starling/runtime/node/loop/loop_host.hpp>
#include <starling/runtime/training/libtorch_backend.hpp>

namespace starling {
namespace {

constexpr auto capsule_name = "dltensor"; // Whoever takes the tensor over renames it.

/// Keeps a tensor's memory from the pool for as long as PyTorch has a view of it.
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

py::capsule lend(const tensor& values) {
  auto* lent = new loan{values, std::ssize(values)};
  const auto where = values.where();
  lent->view = {
      .dl_tensor = {.data = lent->values.mutable_data<void>(),
                    .device = where.is_cuda() ? DLDevice{kDLCUDA, where.gpu} : DLDevice{kDLCPU, 0},
                    .ndim = 1,
                    .dtype = values.type() == dtype::int64 ? DLDataType{kDLInt, 64, 1}
                                                           : DLDataType{kDLFloat, 32, 1},
                    .shape = &lent->size},
      .manager_ctx = lent,
      .deleter = [](DLManagedTensor* self) { delete static_cast<loan*>(self->manager_ctx); }};
  return py::capsule(&lent->view, capsule_name, end_unclaimed_loan);
}

device device_at(std::optional<int> gpu) {
  return gpu ? device{.gpu = *gpu} : device{};
}

duration in_time(double seconds) {
  return std::chrono::duration_cast<duration>(std::chrono::duration<double>(seconds));
}

void bind_values(py::module_& module) {
  py::class_<tensor>(module, "Flat")
      .def(py::init([](size_t size, bool is_integer, std::optional<int> gpu) {
        return tensor::uninitialized(size, device_at(gpu),
                                     is_integer ? dtype::int64 : dtype::float32);
      }))
      .def("__len__", &tensor::size)
      .def("lend", lend);
  py::enum_<assignment::purpose>(module, "Purpose")
      .value("TRAIN", assignment::purpose::train)
      .value("SCORE", assignment::purpose::score)
      .value("FINISH", assignment::purpose::finish);
  py::class_<assignment>(module, "Assignment")
      .def_readonly("purpose", &assignment::what)
      .def_readonly("id", &assignment::id)
      .def_readonly("batch", &assignment::batch)
      .def_readonly("step", &assignment::step)
      .def_readonly("checkpoints", &assignment::checkpoints)
      .def_readonly("bytes_sent", &assignment::bytes_sent)
      .def("take_values",
           [](assignment& work) { return triple_of(std::exchange(work.values, {})); });
}

void bind_terms(py::module_& module) {
  using terms = loop_host::terms;
  py::enum_<optimizer_role>(module, "OptimizerRole")
      .value("NONE", optimizer_role::none)
      .value("CARRIED", optimizer_role::carried)
      .value("TAKES_STEPS", optimizer_role::takes_steps);
  py::class_<terms>(module, "Terms")
      .def_readonly("steps", &terms::steps)
      .def_readonly("local_steps", &terms::local_steps)
      .def_readonly("trainers", &terms::trainers)
      .def_readonly("own_optimizer", &terms::own_optimizer)
      .def_readonly("buffer_momentum", &terms::buffer_momentum)
      .def_readonly("may_be_stale", &terms::may_be_stale)
      .def_readonly("has_memory", &terms::has_memory)
      .def_readonly("threads", &terms::threads)
      .def_readonly("is_supervised", &terms::is_supervised)
      .def_property_readonly("out", [](const terms& self) { return py::bytes(self.out.string()); });
  using seat = loop_mailbox::seat;
  py::class_<seat>(module, "Seat")
      .def_readonly("node", &seat::node)
      .def_readonly("rank", &seat::rank)
      .def_property_readonly("gpu", [](const seat& self) {
        return self.kernels.is_cuda() ? std::optional(self.kernels.gpu) : std::nullopt;
      });
}

/// Names, shape, type, and a function that takes the values.
using frozen_entry =
    std::tuple<std::vector<std::string>, std::vector<int64_t>, std::string, py::function>;

loop_host::local_model local_model_of(const std::vector<frozen_entry>& frozen,
                                      const py::function& describe) {
  loop_host::local_model model{.describe = [&describe] { return describe().cast<std::string>(); }};
  for (const auto& entry : frozen)
    model.frozen.push_back({std::get<0>(entry), std::get<1>(entry), std::get<2>(entry),
                            [&entry](std::span<char> bytes) {
                              std::get<3>(entry)(
                                  py::memoryview::from_memory(bytes.data(), std::ssize(bytes)));
                            }});
  return model;
}

std::unique_ptr<loop_host> join(std::string file, std::optional<std::string> node,
                                std::vector<std::string> assignments,
                                std::optional<std::string> out, std::optional<bool> resume,
                                bool overwrite, bool quiet, script_digests script,
                                const std::vector<frozen_entry>& frozen,
                                const py::function& describe, const flat_triple& first,
                                bool can_score, std::optional<int> gpu) {
  return std::make_unique<loop_host>(
      loop_host::request{.options = {.backend = libtorch_backend,
                                     .source = {.file = std::move(file),
                                                .assignments = std::move(assignments),
                                                .out = std::move(out)},
                                     .name = std::move(node),
                                     .quiet = quiet,
                                     .earlier = policy_for(overwrite, resume),
                                     .script = std::move(script)},
                         .first = weights_of(first),
                         .can_score = can_score,
                         .model_device = device_at(gpu)},
      local_model_of(frozen, describe));
}

void contribute(
    const loop_host& self, uint64_t id, const flat_triple& values, int64_t examples, double loss,
    double seconds,
    const std::vector<std::array<double, sizeof(group_settings) / sizeof(double)>>& groups,
    std::vector<int64_t> unused) {
  const auto& [gradient, reals, integers] = values;
  contribution result{.gradient = gradient,
                      .buffers = {reals, integers},
                      .examples = examples,
                      .loss = loss,
                      .id = id,
                      .took = in_time(seconds),
                      .how = {.unused = std::move(unused)}};
  for (const auto& group : groups)
    result.how.groups.push_back(std::bit_cast<group_settings>(group));
  self.mailbox().send(std::move(result));
}

void send_note(const loop_host& self, int64_t step, bool is_score,
               const std::vector<std::pair<std::string, double>>& metrics) {
  metrics_record content{.step = step, .is_score = is_score};
  for (const auto& [name, value] : metrics)
    content.metrics.push_back({name, {value}});
  self.mailbox().send(std::move(content));
}

void bind_membership(py::module_& module) {
  using namespace py::literals;
  using without_gil = py::call_guard<py::gil_scoped_release>;
  py::class_<loop_host>(module, "Membership")
      .def(py::init(&join), "file"_a, "node"_a, "assignments"_a, "out"_a, "resume"_a, "overwrite"_a,
           "quiet"_a, "script"_a, "frozen"_a, "describe"_a, "first"_a, "can_score"_a, "gpu"_a)
      .def(
          "next",
          [](const loop_host& self, double seconds) {
            return self.mailbox().next(in_time(seconds));
          },
          without_gil())
      .def("has_news", [](const loop_host& self) { return self.mailbox().has_news(); })
      .def("is_over", [](const loop_host& self) { return self.mailbox().is_over(); })
      .def("seat", [](const loop_host& self) { return self.mailbox().place(); })
      .def(
          "run_id", [](const loop_host& self) { return to_hex(self.mailbox().store()->run()); },
          without_gil())
      .def("terms", &loop_host::agreed)
      .def("outcome",
           [](const loop_host& self) {
             const auto& [end, is_mistake] = self.result();
             return std::tuple(is_mistake ? "mistake" : name_of(end.status), py::bytes(end.reason));
           })
      .def("contribute", contribute)
      .def("note", send_note)
      .def("retire", &loop_host::retire)
      .def("interrupt",
           [](const loop_host& self, bool may_be_back) { self.stop({.may_be_back = may_be_back}); })
      .def("fail", [](const loop_host& self, std::string reason) {
        self.stop({.end = {run_status::failed, std::move(reason), true}, .may_be_back = true});
      });
  module.attr("METRICS_MAX") = metrics_record::metrics_max;
  module.attr("METRIC_NAME_BYTES_MAX") = metric::name_bytes_max;
}

} // namespace
} // namespace starling

PYBIND11_MODULE(_core, module) { // NOLINT: none of what it expands to is ours.
  starling::bind_values(module);
  starling::bind_terms(module);
  starling::bind_membership(module);
  starling::bind_experiments(module);
  starling::bind_extensions(module);
}
