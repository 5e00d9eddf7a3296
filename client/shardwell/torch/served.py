"""A model that follows a read-only cluster, with dense weights and rows always of one version."""

import copy
import logging
import math
import threading
import time
from typing import Any

import torch

from shardwell.cluster.versions import common_version
from shardwell.protocol.errors import (
    CheckpointError,
    ClusterError,
    InvalidInputError,
    NotFoundError,
    ShardwellError,
)
from shardwell.protocol.model import checkpoint_in
from shardwell.sync import SyncClient
from shardwell.tables.planner import held_version
from shardwell.torch import stamps
from shardwell.torch.checkpoints import states_in
from shardwell.torch.table_module import TableModule

_LOOK_EVERY_S = 0.5
_PAUSE_S = 0.05
_log = logging.getLogger("shardwell")


class Served:
    """Call it as the model. Before a call, it takes the dense weights of any new version.

    They are those that `save` was given under `key`. Calls from several threads take turns.
    """

    def __init__(self, ps: SyncClient, model: torch.nn.Module, key: str = "model") -> None:
        self.model = model
        self._ps = ps
        self._key = key
        self._cluster = ps.wrapped.planner.connection.cluster
        self._slots = [each.slot for each in model.modules() if isinstance(each, TableModule)]
        if any(slot.courier.planner is not ps.wrapped.planner for slot in self._slots):
            raise InvalidInputError("the model's tables must have been opened with this client")
        self._held: str | None = None
        self._refused: str | None = None  # a version whose weights could not be taken
        self._looked_at = -math.inf
        self._turn = threading.Lock()
        self._answered = threading.local()

    @property
    def version(self) -> str | None:
        """The checkpoint that this thread's last call was answered from."""
        return checkpoint_in(getattr(self._answered, "version", None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + self._cluster.patience.deadline_s
        with self._turn, torch.no_grad():
            may_stay = True
            while True:
                try:
                    if not may_stay or time.monotonic() > self._looked_at + _LOOK_EVERY_S:
                        self._catch_up(may_stay=may_stay and self._held is not None)
                    return self._answer(args, kwargs)
                except ClusterError as error:
                    if error.code != "version_gone" or time.monotonic() > deadline:
                        raise
                    time.sleep(0 if may_stay else _PAUSE_S)
                    may_stay = False

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for slot in self._slots:
            slot.preloaded = None  # rows that were pulled ahead may be of another version
        token = held_version.set(self._held)
        try:
            answer = self.model(*args, **kwargs)
        finally:
            held_version.reset(token)
        self._answered.version = self._held
        return answer

    def _catch_up(self, *, may_stay: bool) -> None:
        """To the newest version that every shard holds."""
        version = self._ps.thread.run(common_version(self._cluster.peers))
        if version != self._held:
            try:
                self._take(version)
            except ShardwellError as error:
                if not may_stay:  # else it serves on, as a shard does with no store
                    raise
                if version != self._refused:
                    _log.error("the model stays at %r: %s", checkpoint_in(self._held), error)
                self._refused = version
        self._looked_at = time.monotonic()

    def _take(self, version: str) -> None:
        name, save_id, *_ = version.split("/")
        try:
            states = states_in(self._ps, name if "@" in name else f"{name}@", save_id)
        except (CheckpointError, NotFoundError) as error:
            if error.code in ("checkpoint_not_found", "store_failed"):  # the shards will move on
                raise ClusterError(str(error), "version_gone") from error
            if isinstance(error, CheckpointError):
                raise
            states = {}
        if self._key not in states:
            raise InvalidInputError(
                f"checkpoint {name!r} has no {self._key!r}: save it with shardwell.torch.save"
            )
        with stamps.ignored():
            before = copy.deepcopy(self.model.state_dict())
            try:
                self.model.load_state_dict(states[self._key])
            except RuntimeError as error:
                self.model.load_state_dict(before)
                raise InvalidInputError(f"checkpoint {name!r} does not fit: {error}") from None
        self._held = version
