"""A model that follows a read-only cluster, with dense weights and rows always of one version."""

import copy
import math
import threading
import time
from typing import Any

import torch

from shardwell.protocol.errors import ClusterError, InvalidInputError, ShardwellError
from shardwell.protocol.model import checkpoint_in
from shardwell.protocol.shard_requests import GetStanding
from shardwell.sync import SyncClient
from shardwell.tables.planner import held_version
from shardwell.torch import stamps
from shardwell.torch.checkpoints import states_in

_LOOK_EVERY_S = 0.5
_PAUSE_S = 0.05


class Served:
    """Call it as the model. Before a call, it takes the dense weights of any new version.

    They are those that `save` was given under `key`. Calls from several threads take turns.
    """

    def __init__(self, ps: SyncClient, model: torch.nn.Module, key: str = "model") -> None:
        self.model = model
        self._ps = ps
        self._key = key
        self._held: str | None = None
        self._looked_at = -math.inf
        self._turn = threading.Lock()
        self._patience_s = ps.wrapped.planner.connection.cluster.patience.deadline_s

    @property
    def version(self) -> str | None:
        """The checkpoint that the last call was answered from."""
        return checkpoint_in(self._held)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + self._patience_s
        with self._turn, torch.no_grad():
            while True:
                try:
                    if time.monotonic() > self._looked_at + _LOOK_EVERY_S:
                        self._catch_up()
                    held_version.set(self._held)
                    return self.model(*args, **kwargs)
                except ClusterError as error:
                    if error.code != "version_gone" or time.monotonic() > deadline:
                        raise
                    self._looked_at = -math.inf
                    time.sleep(_PAUSE_S)
                finally:
                    held_version.set(None)

    def _catch_up(self) -> None:
        """To the newest version that every shard holds."""
        cluster = self._ps.wrapped.planner.connection.cluster
        standings = self._ps.thread.run(cluster.ask_all(GetStanding()))
        if standings[0].role != "follower":
            raise InvalidInputError("Served is for a read-only cluster: use shardwell.torch.load")
        common = [each for each in standings[0].holds if all(each in s.holds for s in standings)]
        current = [each for each in common if any(each == s.holds[0] for s in standings)]
        if not current:
            raise ClusterError(
                "the shards serve no checkpoint yet, or not the same", "version_gone"
            )
        if (version := current[0]) != self._held:
            try:
                self._take(version)
            except ShardwellError:
                if self._held not in common:  # else it serves on, as a shard does with no store
                    raise
        self._looked_at = time.monotonic()

    def _take(self, version: str) -> None:
        name, _, save_id = version.partition("/")
        states = states_in(self._ps, name if "@" in name else f"{name}@", save_id)
        if self._key not in states:
            raise InvalidInputError(f"checkpoint {name!r} has no {self._key!r}")
        with stamps.ignored():
            before = copy.deepcopy(self.model.state_dict())
            try:
                self.model.load_state_dict(states[self._key])
            except RuntimeError:
                self.model.load_state_dict(before)
                raise
        self._held = version
