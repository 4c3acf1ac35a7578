import fashion
import torch
from torch import nn
from torch.utils.data import DataLoader

import starling

torch.manual_seed(0)
data = fashion.dataset("train")
layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
model = nn.Sequential(nn.Flatten(), *layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)

with starling.attach("cluster.toml", model, optimizer=optimizer, scheduler=scheduler) as worker:
    torch.manual_seed(worker.rank)  # So that dropout differs between workers.
    for images, labels in worker.batches(DataLoader(data, 100, sampler=worker.sampler(data))):
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

print(fashion.score(model.eval()))
