"""A model that follows a read-only cluster, with dense weights and rows always of one version."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial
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
from shardwell.torch.checkpoints import state, wrappers
from shardwell.torch.checkpoints.loading import restored_on_error
from shardwell.torch.modules.base import weights_in
from shardwell.torch.rows.pinned import PinnedQueue

_POLL_INTERVAL_S = 0.5
_PAUSE_S = 0.05
_log = logging.getLogger("shardwell")


class _Proxy:
    """Stands for a served model, or for a method or submodule of it.

    Calls, and changes of attributes, go through the follower, so they take turns.
    """

    _target: Any
    _follower: "_Follower"
    _served: "Served"

    def __init__(self, target: Any, follower: "_Follower", served: "Served") -> None:
        vars(self).update(_target=target, _follower=follower, _served=served)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._run(self._target, *args, **kwargs)
        # Methods such as `eval` and `to` return the module, whose direct calls would not follow.
        return self._proxy_of(answer) if isinstance(answer, torch.nn.Module) else answer

    def __getattr__(self, name: str) -> Any:
        target = object.__getattribute__(self, "_target")  # which `copy`'s empty object lacks
        return self._proxy_of(getattr(target, name))

    def __getitem__(self, key: Any) -> Any:
        return self._proxy_of(self._target[key])

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self._run(setattr, self._target, name, value)

    def __delattr__(self, name: str) -> None:
        self._run(delattr, self._target, name)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._follower.answer(partial(function, *args, **kwargs))

    def _proxy_of(self, value: Any) -> Any:
        if value is self._served.model:
            return self._served
        return _Proxy(value, self._follower, self._served) if callable(value) else value


class Served(_Proxy):
    """A model that follows a read-only cluster, and loads the dense weights of each new version.

    They are those that `save` was given under `key`. The model's attributes, methods and submodules
    are used in the same way, as in `served.user_tower(ids)`. Calls from several threads take turns.
    """

    def __init__(self, ps: SyncClient, model: torch.nn.Module, key: str = "model") -> None:
        super().__init__(model, _Follower(ps, model, key), self)

    @property
    def model(self) -> torch.nn.Module:
        """The model itself, whose direct calls do not follow the cluster."""
        return self._follower.model

    @property
    def version(self) -> str | None:
        """The checkpoint that this thread's last call was answered from."""
        return self._follower.version


class _Follower:
    """Keeps a model's dense weights at the version that its rows are read from."""

    def __init__(self, ps: SyncClient, model: torch.nn.Module, key: str) -> None:
        self.model = model
        self._ps = ps
        self._key = key
        self._cluster = ps.wrapped.planner.connection.cluster
        self._weights = weights_in(model)
        if any(weight.queue.planner is not ps.wrapped.planner for weight in self._weights):
            raise InvalidInputError("the model's tables must have been opened with this client")
        self._queue: PinnedQueue | None = None
        self._refused_version: str | None = None  # a version whose weights could not be taken
        self._polled_at = -math.inf
        self._lock = threading.Lock()
        self._calls = _ThreadCalls()
        self._first_thread: threading.Thread | None = None
        self._is_shared = self._is_used_directly = False
        self._retry(lambda: None)  # so that no part of the model is ever used without its weights
        self._polled_at = -math.inf

    @property
    def version(self) -> str | None:
        return checkpoint_in(self._calls.version)

    @property
    def _loaded_version(self) -> str | None:
        """The version of the dense weights, unless something else has loaded the model since."""
        queue = self._queue
        is_pinned = all([weight.queue is queue for weight in self._weights])  # noqa: C419
        return queue.version_id if queue and is_pinned else None

    def answer(self, call: Callable[[], Any]) -> Any:
        if self._calls.is_running:  # a hook of the model has called back
            return call()
        with self._lock, torch.no_grad():
            self._note_use(is_direct=False)
            answer = self._retry(call)
            self._calls.version = self._loaded_version
        return answer

    def _retry(self, call: Callable[[], Any]) -> Any:
        """Make the call at the newest version, and again if the shards drop that meanwhile."""
        deadline, may_stay = time.monotonic() + self._cluster.retry_policy.deadline_s, True
        while True:
            try:
                may_stay &= self._loaded_version is not None
                if not may_stay or time.monotonic() > self._polled_at + _POLL_INTERVAL_S:
                    self._catch_up(may_stay=may_stay)
                return self._call_pinned(call)
            except ClusterError as error:
                if error.code != "version_gone" or time.monotonic() > deadline:
                    raise
                time.sleep(0 if may_stay else _PAUSE_S)
                may_stay = False

    def _call_pinned(self, call: Callable[[], Any]) -> Any:
        """Pin the pulls that the model makes with plain handles, too."""
        token, self._calls.is_running = pinned_version.set(self._loaded_version), True
        try:
            return call()
        finally:
            self._calls.is_running = False
            pinned_version.reset(token)

    def _before_lookup(self) -> None:
        if not self._calls.is_running:
            with self._lock:
                self._note_use(is_direct=True)

    def _note_use(self, *, is_direct: bool) -> None:
        """Refuse direct calls on several threads: they hold no lock while the weights change."""
        self._first_thread = self._first_thread or threading.current_thread()
        is_shared = self._is_shared or self._first_thread is not threading.current_thread()
        if is_shared and (is_direct or self._is_used_directly):
            raise InvalidInputError(
                "a served model that several threads use must not be called directly. Make every "
                "call through its Served, as in served.user_tower(ids)"
            )
        self._is_shared, self._is_used_directly = is_shared, is_direct or self._is_used_directly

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
                self.model.load_state_dict(wrappers.renamed_for(self.model, states[self._key]))
        except RuntimeError as error:
            raise InvalidInputError(f"checkpoint {name!r} does not fit: {error}") from None
        self._queue = PinnedQueue(self._ps, version, self._before_lookup)
        for weight in self._weights:
            weight.move_to(self._queue)


class _ThreadCalls(threading.local):
    """The state of one thread's calls of a `Served`."""

    is_running = False
    version: str | None = None  # of the last answer
