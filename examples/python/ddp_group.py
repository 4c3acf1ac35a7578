"""One machine's DistributedDataParallel group as one worker.

Start it on each machine with torchrun, and give it that machine's node:

    torchrun --standalone --nproc-per-node 8 ddp_group.py cluster.toml first
"""

import contextlib
import sys

import fashion
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import starling

cluster, node = sys.argv[1:]
device = starling.device()
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)
data = fashion.dataset("train")
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
group = nn.parallel.DistributedDataParallel(model)


def follow_leader(worker: starling.Worker | None) -> list[int]:
    """Gives the whole group the leader's model, and its place in the run."""
    place = torch.zeros(4, dtype=torch.long, device=device)
    if worker:
        place[:] = torch.tensor(
            [worker.running, worker.rank, worker.world_size, worker.stats["batches"]]
        )
    for tensor in [place, *model.state_dict().values()]:
        dist.broadcast(tensor, 0)
    return [int(number) for number in place]


with contextlib.ExitStack() as stack:
    worker = None
    if dist.get_rank() == 0:
        worker = stack.enter_context(starling.join(cluster, model, node=node, optimizer=optimizer))
    is_running, machine, machines, done = follow_leader(worker)
    size = dist.get_world_size()
    sampler = DistributedSampler(data, machines * size, machine * size + dist.get_rank())
    batches = starling.cycle(DataLoader(data, 50, sampler=sampler), done)
    while is_running:
        images, labels = next(batches)
        loss = nn.functional.cross_entropy(group(images.to(device)), labels.to(device))
        loss.backward()  # It leaves the group's mean gradient with each member.
        if worker:
            worker.step(loss)
        model.zero_grad()
        is_running, *_ = follow_leader(worker)

print(fashion.score(model))
dist.destroy_process_group()
