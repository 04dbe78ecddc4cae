"""The two lines, in a plain PyTorch loop. Run it, and `dashtrain` in the same folder."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import dashtrain

pixels, labels = load_digits(return_X_y=True)
data = torch.utils.data.TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
loader = torch.utils.data.DataLoader(data, batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

session = dashtrain.watch(model, optimizer, name="pytorch")
for _epoch in range(5):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        session.log(loss=loss)
