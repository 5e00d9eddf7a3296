"""Some objects' tables, and the ranks that train them, for work that only one of those may do."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from shardwell.groups.all_or_fail import AllOrFail
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.sync import SyncClient
from shardwell.torch.distributed.ranks import ranks_of, warn_on_long_wait
from shardwell.torch.modules.base import weights_in
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.training.optimizer import TableOptimizer

_ROUND_S = 2  # NCCL ends a process that waits long in one collective


class RankCoordinator:
    """The ranks that train some objects. Building it waits for this rank's pushes and writes."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise InvalidInputError('the objects must be a mapping, such as {"model": model}')
        if stateless_keys := [
            key for key, target in objects.items() if not hasattr(target, "state_dict")
        ]:
            raise InvalidInputError(
                f"{stateless_keys[0]} has no state_dict: plain values go in metadata="
            )
        models = [target for target in objects.values() if isinstance(target, torch.nn.Module)]
        # Frameworks wrap an optimizer, and keep it under this name.
        candidates = [getattr(target, "optimizer", target) for target in objects.values()]
        optimizers = [
            candidate for candidate in candidates if isinstance(candidate, TableOptimizer)
        ]
        weights = weights_in(
            *models, *(m for optimizer in optimizers for m in optimizer.table_modules)
        )
        self._dense = [optimizer.dense_tables for optimizer in optimizers if optimizer.dense_tables]
        dense_tables = [table for dense in self._dense for table in dense.tables]
        handles = [*(weight.table for weight in weights), *dense_tables]
        self.tables = list(dict.fromkeys(handle.name for handle in handles))
        queues = list(dict.fromkeys(map(RequestQueue.of, handles)))
        for queue in queues:
            queue.settle()
            if queue.has_dense and not self._dense:
                raise InvalidInputError("dense parameters are in tables: give their optimizer too")
        for weight in weights:
            weight.write_back_if_allowed()
        for queue in queues:
            queue.forget_rows()
        self._shared_queue = next((queue for queue in queues if queue.communicator), None)
        self._ranks = None if self._shared_queue else ranks_of(next(iter(models), None))

    def barrier(self) -> bool:
        """Wait for the other ranks, and return whether this one is the lowest."""
        if self._shared_queue is not None and (communicator := self._shared_queue.communicator):
            ranks = self._shared_queue.run(communicator.barrier())
            for dense in self._dense:
                dense.pull()
            return min(ranks) == communicator.group.rank
        if self._ranks is None:
            return True
        with warn_on_long_wait("save or load a model that has tables"):
            self._failed_ranks(False)
        return self._ranks.rank == 0

    def once(self, work: Callable[[], object]) -> None:
        """Have the lowest rank do the work while the others wait. All raise if it fails."""
        is_lowest, detail = self.barrier(), "the lowest rank could not do it: see its error"
        with AllOrFail(self._failed_ranks, lambda _: CheckpointError(detail, "store_failed")):
            if self._ranks is None:
                if is_lowest:
                    work()
                return
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(work if is_lowest else lambda: None)
                while self._ranks.gather([bool(wait([future], _ROUND_S).not_done)]).any():
                    pass
                future.result()

    def check_on_all(self, check: Callable[[], None]) -> None:
        """Wait for the other ranks, and run the check on each. All raise if it fails on any."""
        self.barrier()
        detail = "it failed on another rank: see its error"
        with AllOrFail(self._failed_ranks, lambda _: CheckpointError(detail, "store_failed")):
            check()

    def broadcast(self, values: list[bool]) -> list[bool]:
        """Return the values that the lowest rank gives."""
        return values if self._ranks is None else list(map(bool, self._ranks.gather(values)[0]))

    def reopen(self, ps: SyncClient) -> None:
        """Open the tables again after a load. Every rank calls this."""
        for table in self.tables:
            ps.table(table)
        self.barrier()  # at which geo copies fetch what was loaded

    def _failed_ranks(self, has_failed: bool) -> list[int]:
        if self._shared_queue is not None and (communicator := self._shared_queue.communicator):
            return self._shared_queue.run(communicator.gather_failures(has_failed))
        return [0] if self._ranks is not None and self._ranks.gather([has_failed]).any() else []
