"""A plain PyTorch model and made-up data, for the Lightning and Accelerate examples."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

USERS, ITEMS, DIM = 100, 50, 8


def made_up_ratings():
    """For training, and held out. Each is the product of a user's taste and an item's flavour."""
    torch.manual_seed(0)
    tastes, flavours = torch.randn(USERS, 2), torch.randn(ITEMS, 2)
    users, items = torch.randint(USERS, (6000,)), torch.randint(ITEMS, (6000,))
    columns = users, items, (tastes[users] * flavours[items]).sum(1)
    return [
        TensorDataset(*(each[part] for each in columns)) for part in torch.arange(6000).split(5000)
    ]


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, DIM), nn.Embedding(ITEMS, DIM)
        self.head = nn.Linear(DIM, 1)
        for each in (self.users, self.items):
            nn.init.normal_(each.weight, std=0.1)

    def forward(self, users, items, ratings):
        """The mean squared error."""
        scores = self.head(self.users(users) * self.items(items)).squeeze(1)
        return (scores - ratings).square().mean()
