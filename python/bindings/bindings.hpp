#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <starling/runtime/node/loop/buffer_changes.hpp>

// The parts of starling._core. starling/_core.pyi describes each name.

namespace starling {

namespace py = pybind11;

/// Parameters, real buffers and integer buffers.
using flat_triple = std::tuple<tensor, tensor, tensor>;
/// The fields of a `buffer_state`: real buffers, integer buffers and the norms' momenta.
using buffer_triple = std::tuple<tensor, tensor, std::map<std::string, double>>;

inline flat_triple triple_of(const weights& model) {
  return {model.parameters, model.buffers.reals, model.buffers.integers};
}

inline weights weights_of(const flat_triple& values) {
  const auto& [parameters, reals, integers] = values;
  return {parameters, {reals, integers}};
}

inline buffer_state buffer_state_of(const buffer_triple& buffers) {
  const auto& [reals, integers, momenta] = buffers;
  return {{reals, integers}, momenta};
}

inline device device_at(std::optional<int> gpu) {
  return gpu ? device{.gpu = *gpu} : device{};
}

/// Calls Python from any thread. An exception is cut to its first line, so that it fits a message.
template <class Answer>
Answer from_python(auto call) {
  const py::gil_scoped_acquire gil;
  try {
    return call().template cast<Answer>();
  } catch (const py::error_already_set& raised) {
    const std::string text = raised.what();
    throw std::runtime_error(text.substr(0, text.find('\n')));
  }
}

void bind_experiments(py::module_& module);
void bind_extensions(py::module_& module);
void bind_loop(py::module_& module);

} // namespace starling
