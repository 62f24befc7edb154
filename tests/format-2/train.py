"""Two steps of a linear layer, whose weight and bias take 256 * 257 * 4 bytes."""

import torch

model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.ones(32, 256)).sum().backward()
    optimizer.step()
