"""A model that follows a read-only cluster, with dense weights and rows always of one version."""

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
from shardwell.tables.planner import pinned_version
from shardwell.torch.checkpoints import state
from shardwell.torch.checkpoints.loading import restored_on_error
from shardwell.torch.modules.base import TableModule

_POLL_INTERVAL_S = 0.5
_PAUSE_S = 0.05
_log = logging.getLogger("shardwell")


class Served:
    """Is called as its model is, and first loads the dense weights of any new version.

    They are those that `save` was given under `key`. Calls from several threads take turns.
    """

    def __init__(self, ps: SyncClient, model: torch.nn.Module, key: str = "model") -> None:
        self.model = model
        self._ps = ps
        self._key = key
        self._cluster = ps.wrapped.planner.connection.cluster
        modules = (each for each in model.modules() if isinstance(each, TableModule))
        self._queues = {module.table_weight.queue for module in modules}
        if any(queue.planner is not ps.wrapped.planner for queue in self._queues):
            raise InvalidInputError("the model's tables must have been opened with this client")
        self._loaded_version: str | None = None
        self._refused_version: str | None = None  # a version whose weights could not be taken
        self._polled_at = -math.inf
        self._lock = threading.Lock()
        self._last_call = threading.local()

    @property
    def version(self) -> str | None:
        """The checkpoint that this thread's last call was answered from."""
        return checkpoint_in(getattr(self._last_call, "version", None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + self._cluster.retry_policy.deadline_s
        with self._lock, torch.no_grad():
            may_stay = True
            while True:
                try:
                    if not may_stay or time.monotonic() > self._polled_at + _POLL_INTERVAL_S:
                        self._catch_up(may_stay=may_stay and self._loaded_version is not None)
                    return self._call_model(args, kwargs)
                except ClusterError as error:
                    if error.code != "version_gone" or time.monotonic() > deadline:
                        raise
                    time.sleep(0 if may_stay else _PAUSE_S)
                    may_stay = False

    def _call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for queue in self._queues:
            queue.forget_rows()  # rows that the trainer holds may be of another version
        token = pinned_version.set(self._loaded_version)
        try:
            answer = self.model(*args, **kwargs)
        finally:
            pinned_version.reset(token)
        self._last_call.version = self._loaded_version
        return answer

    def _catch_up(self, *, may_stay: bool) -> None:
        """Move to the newest version that every shard holds."""
        version = self._ps.thread.run(common_version(self._cluster.peers))
        if version != self._loaded_version:
            try:
                self._load_weights(version)
            except ShardwellError as error:
                if not may_stay:  # else it serves on, as a shard does with no store
                    raise
                if version != self._refused_version:
                    _log.error(
                        "the model stays at %r: %s", checkpoint_in(self._loaded_version), error
                    )
                self._refused_version = version
        self._polled_at = time.monotonic()

    def _load_weights(self, version: str) -> None:
        name, save_id, *_ = version.split("/")
        try:
            states = state.download(self._ps, name if "@" in name else f"{name}@", save_id).states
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
        try:
            with restored_on_error({self._key: self.model}):
                self.model.load_state_dict(states[self._key])
        except RuntimeError as error:
            raise InvalidInputError(f"checkpoint {name!r} does not fit: {error}") from None
        self._loaded_version = version
