"""The smallest factory: a module and example inputs. Try `planner profile examples/models/mlp.py:build`."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).relu())


class Classifier(nn.Module):
    def __init__(self, features=32, width=64, depth=4, classes=16):
        super().__init__()
        self.stem = nn.Linear(features, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, classes)

    def forward(self, features, labels):
        return nn.functional.cross_entropy(self.head(self.blocks(self.stem(features))), labels)


def build():
    return Classifier(), (torch.randn(4, 32), torch.arange(4))
