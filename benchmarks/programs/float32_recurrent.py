"""Train a gated recurrent network in float32 with PyTorch, on batches of 16 sequences."""

import torch
from torch import nn

torch.manual_seed(0)
cell, readout = nn.GRUCell(64, 512), nn.Linear(512, 64)
optimiser = torch.optim.Adam([*cell.parameters(), *readout.parameters()])
series = torch.randn(41, 16, 64).cumsum(0) / 5

for _ in range(50):
    hidden, loss = None, 0
    for now, following in zip(series, series[1:], strict=False):  # noqa: RUF007
        hidden = cell(now, hidden)
        loss += nn.functional.mse_loss(readout(hidden), following)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(loss.item())
