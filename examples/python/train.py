import fashion
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import starling

torch.manual_seed(0)
data = fashion.dataset("train")
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)

with starling.join("cluster.toml", model, optimizer=optimizer, scheduler=scheduler) as worker:
    sampler = DistributedSampler(data, worker.world_size, worker.rank)
    for images, labels in worker.batches(DataLoader(data, 100, sampler=sampler)):
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        worker.step(loss)

print(fashion.score(model))
