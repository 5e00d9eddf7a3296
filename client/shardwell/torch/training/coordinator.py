"""Some objects' tables, and the ranks that train them, for work that only one of those may do."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from shardwell.groups.all_or_fail import AllOrFail
from shardwell.protocol.errors import CheckpointError, InvalidInputError
from shardwell.sync import SyncClient
from shardwell.torch.distributed.ranks import ranks_of, telling_of_a_long_wait
from shardwell.torch.modules.base import weights_in
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.training.optimizer import TableOptimizer

_ROUND_S = 2  # NCCL ends a process that waits long in one collective


class RankCoordinator:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise InvalidInputError('the objects must be a mapping, such as {"model": model}')
        if odd := [key for key, each in objects.items() if not hasattr(each, "state_dict")]:
            raise InvalidInputError(f"{odd[0]} has no state_dict: plain values go in metadata=")
        models = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
        # Frameworks wrap an optimizer, and keep it under this name.
        unwrapped = [getattr(each, "optimizer", each) for each in objects.values()]
        optimizers = [each for each in unwrapped if isinstance(each, TableOptimizer)]
        weights = weights_in(*models, *(m for each in optimizers for m in each.table_modules))
        self._dense = [each.dense_tables for each in optimizers if each.dense_tables]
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
        self._shared = next((each for each in queues if each.communicator), None)
        self._ranks = None if self._shared else ranks_of(next(iter(models), None))

    def meet(self) -> bool:
        """Whether this rank is the lowest."""
        if self._shared is not None and (communicator := self._shared.communicator):
            ranks = self._shared.run(communicator.barrier())
            for dense in self._dense:
                dense.pull()
            return min(ranks) == communicator.group.rank
        if self._ranks is None:
            return True
        with telling_of_a_long_wait("save or load a model that has tables"):
            self._who_failed(False)
        return self._ranks.rank == 0

    def once(self, work: Callable[[], object]) -> None:
        """The lowest rank does it while the others wait, and all raise if it fails."""
        is_lowest, detail = self.meet(), "the lowest rank could not do it: see its error"
        with AllOrFail(self._who_failed, lambda _: CheckpointError(detail, "store_failed")):
            if self._ranks is None:
                if is_lowest:
                    work()
                return
            with ThreadPoolExecutor(1) as pool:
                working = pool.submit(work if is_lowest else lambda: None)
                while self._ranks.gather([bool(wait([working], _ROUND_S).not_done)]).any():
                    pass
                working.result()

    def lowest_rank_s(self, values: list[bool]) -> list[bool]:
        """Return the values that the lowest rank gives."""
        return values if self._ranks is None else list(map(bool, self._ranks.gather(values)[0]))

    def reopen(self, ps: SyncClient) -> None:
        """Every rank calls this after a load."""
        for each in self.tables:
            ps.table(each)
        self.meet()  # at which geo copies fetch what was loaded

    def _who_failed(self, own: bool) -> list[int]:
        if self._shared is not None and (communicator := self._shared.communicator):
            return self._shared.run(communicator.gather_failures(own))
        return [0] if self._ranks is not None and self._ranks.gather([own]).any() else []
