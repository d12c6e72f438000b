"""Train a small CNN on 8x8 digits in PyTorch, and export it to ONNX.

Needs torch, onnx and scikit-learn. Writes model.onnx, calib.npy and test.npz here.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
torch.manual_seed(0)

digits = load_digits()
order = torch.randperm(len(digits.target))
x = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)[order]
labels = torch.tensor(digits.target)[order]

model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.Conv2d(8, 16, 3),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(144, 10),
)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(400):
    batch = torch.randint(200, len(x), (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
    optimizer.step()

names = {"input_names": ["image"], "output_names": ["scores"]}
torch.onnx.export(model.eval(), (x[:1],), HERE / "model.onnx", dynamo=False, **names)
np.save(HERE / "calib.npy", x[200:328].numpy())
np.savez_compressed(HERE / "test.npz", x=x[:200].numpy(), labels=labels[:200].numpy())
