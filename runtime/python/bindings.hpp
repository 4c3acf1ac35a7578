#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <starling/actors/weights.hpp>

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

void bind_experiments(py::module_& module);
void bind_extensions(py::module_& module);

} // namespace starling
