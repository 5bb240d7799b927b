"""Train a small transformer in bfloat16 with PyTorch."""

import torch
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0, batch_first=True)
model = nn.TransformerEncoder(layer, 3).bfloat16()
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(2, 8, 64, 384, dtype=torch.bfloat16)

for _ in range(15):
    loss = nn.functional.mse_loss(model(x).float(), y.float())
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(loss.item())
