"""Fashion-MNIST, and a way to score a model on it. docs/tutorial.md says where to get the data."""

import gzip
import os
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def dataset(part: str) -> TensorDataset:
    """`part` is "train" or "t10k"."""

    def read(name: str, header: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header)

    images = read("images-idx3", 16).view(-1, 1, 28, 28).div(255).sub_(0.2860).div_(0.3530)
    return TensorDataset(images, read("labels-idx1", 8).long())


def score(model: torch.nn.Module) -> dict[str, float]:
    device = next(model.parameters()).device
    examples = dataset("t10k")
    with torch.no_grad():
        outputs = torch.cat([model(x.to(device)).cpu() for x, _ in DataLoader(examples, 500)])
    labels = examples.tensors[1]
    return {
        "loss": cross_entropy(outputs, labels).item(),
        "accuracy": outputs.argmax(1).eq(labels).float().mean().item(),
    }
