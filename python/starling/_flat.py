"""Copies between a model's tensors and Starling's flat ones."""

from collections.abc import Sequence

import torch
from torch._utils import _unflatten_dense_tensors

from starling import _core
from starling._core import Flat

_shared_gpus: set[int] = set()  # Those on which Starling has lent a tensor.


def tensor_of(flat: Flat) -> torch.Tensor:
    """A tensor that shares the memory of `flat`. After using one on a GPU, call `hand_back`.

    Starling works on a stream of its own, which PyTorch's current stream is made to wait for here.
    """
    tensor = torch.from_dlpack(flat.lend()) if len(flat) else torch.empty(0)
    if tensor.is_cuda:
        _shared_gpus.add(gpu := tensor.device.index)
        _core.make_stream_wait(gpu, torch.cuda.current_stream(gpu).cuda_stream)
    return tensor


def hand_back() -> None:
    """Has Starling's stream wait for what PyTorch has queued. The host does not wait."""
    for gpu in _shared_gpus:
        _core.wait_for_stream(gpu, torch.cuda.current_stream(gpu).cuda_stream)


def views_of(flat: Flat, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of `flat`, one after the other, in the shapes of `like`."""
    views: list[torch.Tensor] = _unflatten_dense_tensors(tensor_of(flat), like) if like else []
    return views


def copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
    hand_back()


def flatten(
    tensors: Sequence[torch.Tensor], *, is_integer: bool = False, gpu: int | None = None
) -> Flat:
    flat = Flat(sum(tensor.numel() for tensor in tensors), is_integer, gpu)
    copy(views_of(flat, tensors), tensors)
    return flat


def flatten_gradients(
    parameters: Sequence[torch.Tensor], gpu: int | None, scale: float = 1
) -> tuple[Flat, list[int]]:
    """The gradients divided by `scale`, and the indices of the parameters that have none."""
    flat = Flat(sum(parameter.numel() for parameter in parameters), False, gpu)
    views = views_of(flat, parameters)
    gradients = [parameter.grad for parameter in parameters]
    copy(
        views,
        [
            view.new_zeros(()) if gradient is None else gradient.to_dense()
            for view, gradient in zip(views, gradients, strict=True)
        ],
    )
    if scale != 1:
        tensor_of(flat).div_(scale)
        hand_back()
    return flat, [index for index, gradient in enumerate(gradients) if gradient is None]


def load_gradients(
    parameters: Sequence[torch.Tensor], flat: Flat, unused: Sequence[int], scale: float
) -> None:
    """The inverse of `flatten_gradients`."""
    whole = tensor_of(flat) if scale == 1 else tensor_of(flat) * scale
    parts = _unflatten_dense_tensors(whole, parameters)
    targets, sources, skipped = [], [], set(unused)
    for index, (parameter, values) in enumerate(zip(parameters, parts, strict=True)):
        gradient = parameter.grad
        if index in skipped or (gradient is None and not parameter.requires_grad):
            parameter.grad = None
        elif gradient is not None and gradient.is_sparse:
            parameter.grad = values.to(parameter).to_sparse(gradient.sparse_dim())
        else:
            if gradient is None:
                gradient = parameter.grad = torch.empty_like(parameter)
            targets.append(gradient)
            sources.append(values)
    copy(targets, sources)


def checksums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sums of the bits, which are made where the tensors are."""
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    sums = [
        sum(
            # In parts, since the sum first widens all that it is given.
            (part.sum() for part in bits.split(1 << 22)),
            bits.new_zeros((), dtype=torch.int64),
        )
        for tensor in tensors
        for bits in [tensor.data.reshape(-1).view(words.get(tensor.element_size(), torch.int64))]
    ]
    return [int(own) for own in sums]
