"""Seeded sequences of what users do, in any order, on an offloaded model and on its twin."""

import copy
import random

import pytest

import shardwell as sw
from support import needs

torch = needs.module("torch")
swt = needs.module("shardwell.torch")
from support.twins import batches, loss_of, train_both, twins  # noqa: E402

utils = torch.nn.utils


class Loop:
    """Each public method is an action. It returns what the user would see."""

    def __init__(self, model, optimizer, seed):
        self._model, self._optimizer, self._random = model, optimizer, random.Random(seed)
        self._losses, self._state = [], None

    def forward(self):
        (ids,) = batches(1, self._random.choice([1, 8, 30]), self._random.randrange(99))
        self._losses.append(loss_of(self._model(ids)))
        return self._losses[-1].detach()

    def backward(self):
        if self._losses:
            count = self._random.randint(1, len(self._losses))
            sum(self._losses[:count]).backward()
            del self._losses[:count]

    def abandon(self):
        self._losses.clear()

    def zero_grad(self):
        self._random.choice([self._model, self._optimizer]).zero_grad(self._random.random() < 0.7)

    def clip(self):
        return utils.clip_grad_norm_(self._model.parameters(), 0.5)

    def step(self):
        self.abandon(), self.clip(), self._optimizer.step()

    def train(self):
        for _ in range(3):
            self.zero_grad(), self.forward(), self.backward(), self.step()

    def evaluate(self):
        with torch.no_grad():
            return self._model(batches(1)[0])

    def cast(self):
        self.abandon(), self._model.double().float()

    def freeze(self):
        self.abandon(), self._model.zero_grad()
        self._model.users.requires_grad_(self._random.random() < 0.7)

    def measure(self):
        grads = [p.grad for p in self._model.parameters() if p.grad is not None]
        return torch.as_tensor(sum(grad.abs().sum() for grad in grads), dtype=torch.float32)


class MatrixLoop(Loop):
    def penalize(self):
        self._losses.append(0.01 * self._model.items.weight.square().sum())

    def write(self):
        self.abandon(), self._model.users.weight.data[self._random.randrange(4)].add_(0.1)

    def mask(self):
        if (grad := self._model.items.weight.grad) is not None:
            grad[:5] = 0

    def keep_state(self):
        self._state = self._random.choice([copy.deepcopy, dict])(self._model.state_dict())

    def restore(self):
        if self._state is not None:
            self.abandon(), self._model.load_state_dict(self._state)
            self._state = None


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("kind", "limit"), [(Loop, 0), (MatrixLoop, 2**20)])
def test_any_order_of_actions_gives_pytorch_s_numbers(connect, kind, limit, seed):
    names = [name for name in dir(kind) if not name.startswith("_")]
    actions = random.Random(seed).choices([*names, *["forward", "backward"] * 3], k=60)

    def run(model, optimizer):
        loop = kind(model, optimizer, seed)
        return [getattr(loop, action)() for action in actions]

    train_both(twins(connect("local"), sw.SGD(0.1), matrix_bytes_max=limit), run)
