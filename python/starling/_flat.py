"""Copies between a model's tensors and Starling's flat ones."""

from collections.abc import Sequence

import torch

from starling._core import Flat


def tensor_of(flat: Flat) -> torch.Tensor:
    """A tensor that shares the memory of `flat`."""
    return torch.from_dlpack(flat.lend()) if len(flat) else torch.empty(0)


def views_of(flat: Flat, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of `flat`, one after the other, in the shapes of `like`."""
    if not like:
        return []
    parts = tensor_of(flat).split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Waits for the copy, since Starling's kernels do not wait for PyTorch's streams."""
    if not targets:
        return
    with torch.no_grad():
        torch._foreach_copy_(targets, sources)
    wait_for([*targets, *sources])


def wait_for(tensors: Sequence[torch.Tensor]) -> None:
    for gpu in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()


def flatten(
    tensors: Sequence[torch.Tensor], *, is_integer: bool = False, gpu: int | None = None
) -> Flat:
    flat = Flat(sum(tensor.numel() for tensor in tensors), is_integer, gpu)
    copy(views_of(flat, tensors), tensors)
    return flat
