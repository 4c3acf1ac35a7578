// Rules and attacks that are written in Python.

#include "bindings.hpp"

#include <starling/extensions.hpp>

namespace starling {
namespace {

/// A copy, since Python may change it or keep it.
tensor copy_of(std::span<const float> values) {
  auto copy = tensor::uninitialized(values.size());
  std::ranges::copy(values, copy.mutable_data());
  return copy;
}

std::vector<float> call(nb::handle function, const auto&... arguments) {
  const auto result = from_python<tensor>([&] { return function(arguments...); });
  return {result.values().begin(), result.values().end()};
}

// The functions are never released: the registry outlives the interpreter.

void add_rule(std::string name, nb::callable function, extension_keys keys, int rows_per_liar,
              int rows_beyond) {
  register_rule({.name = std::move(name),
                 .aggregate =
                     [own = function.release()](const custom_rule::input& round) {
                       return call(own, copy_of(round.gradients.values), round.gradients.rows,
                                   round.faulty, round.seed, round.keys);
                     },
                 .keys = std::move(keys),
                 .rows_per_liar = rows_per_liar,
                 .rows_beyond = rows_beyond});
}

void add_attack(std::string name, nb::callable function, extension_keys keys, bool needs_honest) {
  register_attack({.name = std::move(name),
                   .forge =
                       [own = function.release()](const custom_attack::input& known) {
                         return call(own, copy_of(known.own), copy_of(known.honest.values),
                                     known.faulty, known.seed, known.keys);
                       },
                   .keys = std::move(keys),
                   .needs_honest = needs_honest});
}

} // namespace

void bind_extensions(nb::module_& module) {
  module.def("register_rule", add_rule);
  module.def("register_attack", add_attack);
}

} // namespace starling
