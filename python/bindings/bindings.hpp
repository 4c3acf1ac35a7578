#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <starling/kernels/weights.hpp>

// The parts of starling._core. starling/_core.pyi describes each name.

namespace starling {

namespace py = pybind11;

using flat_triple = std::tuple<tensor, tensor, tensor>;

inline flat_triple triple_of(const weights& model) {
  return {model.parameters, model.buffers.reals, model.buffers.integers};
}

inline weights weights_of(const flat_triple& values) {
  const auto& [parameters, reals, integers] = values;
  return {parameters, {reals, integers}};
}

/// From any thread. What Python raises comes out as one line, which can go into a message.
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

} // namespace starling
