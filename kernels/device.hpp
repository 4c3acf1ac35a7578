#pragma once

namespace starling {

/// Where values live: in host memory by default, else on one GPU.
struct device {
  int gpu = -1;

  bool is_cuda() const { return gpu >= 0; }
  bool operator==(const device& other) const { return gpu == other.gpu; }
};

} // namespace starling
