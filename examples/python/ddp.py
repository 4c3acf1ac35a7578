import fashion
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
data = fashion.dataset("train")
layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
model = nn.Sequential(nn.Flatten(), *layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)

torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(torch.distributed.get_rank())  # So that dropout differs between workers.
sampler = DistributedSampler(data)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for images, labels in DataLoader(data, 100, sampler=sampler):
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
torch.distributed.destroy_process_group()

print(fashion.score(model.eval()))
