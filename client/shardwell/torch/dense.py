"""A model's dense parameters, each in a dense table that a communicator trains."""

from typing import Any

import numpy as np
import torch

from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import DenseSpec
from shardwell.sync import SyncCommunicator
from shardwell.tables.bundles import Wanted
from shardwell.tables.gradients import Gradient
from shardwell.torch.courier import Courier, plain


class DenseParameters:
    def __init__(
        self,
        parameters: dict[str, torch.nn.Parameter],
        optimizer: Optimizer,
        communicator: SyncCommunicator,
    ) -> None:
        """Every rank calls this. A new table starts from the lowest rank's weights."""
        self.courier = Courier.of(communicator)
        self.courier.has_dense = True
        self.optimizer = optimizer
        self.parameters = list(parameters.values())
        existing = self.courier.run(communicator._wrapped._client.tables())
        is_first = min(communicator.barrier()) == communicator._wrapped._group.rank
        self.tables = []
        for name, parameter in parameters.items():
            self.tables.append(
                communicator.create_table(DenseSpec(name, tuple(parameter.shape), optimizer))
            )
            if is_first and name not in existing:
                self.tables[-1].table.set(_as_array(parameter))
        communicator.barrier()
        self.pull()

    def gradients(self, lr: float | None) -> list[Gradient]:
        return [
            Gradient(plain(table), None, _as_array(parameter.grad), lr=lr)
            for table, parameter in zip(self.tables, self.parameters, strict=True)
            if parameter.grad is not None
        ]

    def pull(self) -> None:
        pulled = self.courier.pull([Wanted(plain(table)) for table in self.tables]).result()
        with torch.no_grad():
            for parameter, weights in zip(self.parameters, pulled, strict=True):
                parameter.copy_(torch.from_numpy(weights))


def _as_array(tensor: torch.Tensor) -> Any:
    return np.array(tensor.detach().to_dense().float().cpu().numpy(), order="C")
