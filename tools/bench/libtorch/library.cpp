#include <starling/runtime/training/models/devices.hpp>
#include <starling/tools/bench/bench.hpp>

namespace starling::bench {

device device_for(const options& given) {
  using enum config::device_request::kind;
  return place({.wanted = given.cuda ? cuda : cpu}, gpus_of_kernels(), gpus_of_libtorch()).kernels;
}

extern "C" const against_libtorch* starling_torch_benchmarks() {
  static constexpr against_libtorch parts{time_updates, time_headline_kernels, time_aggregation,
                                          time_compression};
  return &parts;
}

} // namespace starling::bench
