#pragma once

namespace starling {

/// Has LibTorch take its large blocks from Starling's pool, for the rest of this process. With
/// malloc, each step would get its gradients from the kernel afresh, page by page.
void pool_torch_memory();

} // namespace starling
