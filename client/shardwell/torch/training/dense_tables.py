"""A model's dense parameters, each in a dense table that a communicator trains."""

import numpy as np
import torch

from shardwell.protocol.bundles import Floats
from shardwell.protocol.optimizers import Optimizer
from shardwell.protocol.specs import DenseSpec
from shardwell.sync import SyncCommunicator
from shardwell.tables import inputs
from shardwell.tables.routed_push import RoutedPush
from shardwell.torch.rows.request_queue import RequestQueue


class DenseParameters:
    """Parameters whose weights are pulled from dense tables after every step."""

    def __init__(
        self,
        parameters: dict[str, torch.nn.Parameter],
        optimizer: Optimizer,
        communicator: SyncCommunicator,
    ) -> None:
        """Open the tables on every rank. A new one starts from the lowest rank's weights."""
        self.queue = RequestQueue.of(communicator)
        self.queue.has_dense = True
        self.optimizer = optimizer
        self.parameters = list(parameters.values())
        existing_tables = self.queue.run(communicator.wrapped.client.tables())
        is_first = min(communicator.barrier()) == communicator.wrapped.group.rank
        self.tables = []
        for name, parameter in parameters.items():
            self.tables.append(
                communicator.create_table(DenseSpec(name, tuple(parameter.shape), optimizer))
            )
            if is_first and name not in existing_tables:
                self.tables[-1].table.set(_as_array(parameter))
        communicator.barrier()
        self.pull()

    def gradients(self, lr: float | None) -> list[RoutedPush]:
        """Return the gradients as one push, if there are any."""
        names, table_inputs, planner = [], [], self.queue.planner
        for table, parameter in zip(self.tables, self.parameters, strict=True):
            if parameter.grad is not None:
                rate = inputs.rate_for(self.optimizer, lr, table.name)
                names.append(table.name)
                table_inputs.append(inputs.dense_rows(table.spec, _as_array(parameter.grad), rate))
        return (
            [planner.route_write(planner.connection.plan(tuple(names)), table_inputs)]
            if names
            else []
        )

    def pull(self) -> None:
        planner, communicator = self.queue.planner, self.queue.communicator
        if not self.tables or communicator is None:
            return
        plan = planner.connection.plan(tuple(table.name for table in self.tables))
        table_inputs = [inputs.pull_input(table.spec, None) for table in self.tables]
        values = self.queue.run(planner.pull(plan, table_inputs, communicator.fetch))
        with torch.no_grad():
            for parameter, weights in zip(self.parameters, values, strict=True):
                parameter.copy_(torch.from_numpy(weights))


def _as_array(tensor: torch.Tensor) -> Floats:
    return np.asarray(tensor.detach().to_dense().float().cpu().numpy(), order="C")
