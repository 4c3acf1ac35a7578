"""ResNet-18, which has BatchNorm, on Fashion-MNIST. It needs torchvision.

starling run resnet_async.toml -- python resnet.py
starling run resnet_gossip.toml -- python resnet.py
"""

import fashion
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.models import resnet18

import starling

device = starling.device()
data = fashion.dataset("train")
model = resnet18(num_classes=10)
model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.5, weight_decay=5e-4)

with starling.join(None, model, optimizer=optimizer, evaluate=fashion.score) as worker:
    sampler = DistributedSampler(data, worker.world_size, worker.rank)
    for images, labels in worker.batches(DataLoader(data, 64, sampler=sampler, drop_last=True)):
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        worker.step(loss)
