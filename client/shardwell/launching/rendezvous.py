"""An all-gather of JSON among a job's ranks, through the key-value store of `torch.distributed`.

It makes no process group, so the program may call `init_process_group` before or after `launch`.
"""

import hashlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Protocol

import orjson

from shardwell.launching.environment import slurm_master
from shardwell.protocol.errors import GroupError, InvalidInputError

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

_PAUSE_MIN_S, _PAUSE_MAX_S = 0.002, 0.2


class Rendezvous(Protocol):
    """The job's processes. `master` is a host that all of them reach, if the job names one."""

    rank: int
    master: str | None

    def all_gather(self, value: object) -> list[Any]:
        """Return every rank's value, by rank. Raise `GroupError` if one of them has aborted."""

    def abort(self, cause: str) -> None:
        """Make the other ranks' calls raise, without waiting for them."""


def join_job(timeout_s: float) -> Rendezvous:
    """Meet the other ranks of the job around this process, if there is one."""
    dist, master = sys.modules.get("torch.distributed"), os.environ.get("MASTER_ADDR")
    if dist is not None and dist.is_available() and dist.is_initialized():
        store = dist.group.WORLD.get_group_store()
        return StoreRendezvous(store, dist.get_rank(), dist.get_world_size(), master, timeout_s)
    # torchrun's variables come first, because `srun torchrun ...` has Slurm's as well.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        url = "env://" if int(os.environ["WORLD_SIZE"]) > 1 else None
    elif slurm := slurm_master():
        master = slurm.host
        url = f"tcp://{master}:{slurm.port}?rank={slurm.rank}&world_size={slurm.size}"
    else:
        url = None
    if url is None:
        return SingleProcess()
    try:
        from torch.distributed.rendezvous import rendezvous
    except ModuleNotFoundError:
        raise InvalidInputError("launch needs the torch extra in a job of several ranks") from None
    with _as_group_error():
        store, rank, size = next(rendezvous(url, timeout=timedelta(seconds=timeout_s)))
    return StoreRendezvous(store, rank, size, master, timeout_s)


class SingleProcess:
    """The rendezvous of a process that has no job around it."""

    rank = 0
    master: str | None = None

    def all_gather(self, value: object) -> list[Any]:
        return [value]

    def abort(self, cause: str) -> None:
        pass


class StoreRendezvous:
    """The rendezvous of several ranks. A value is deleted as soon as all of them have read it."""

    def __init__(
        self, store: "Store", rank: int, size: int, master: str | None, timeout_s: float
    ) -> None:
        self.rank, self.master = rank, master
        self._store, self._size, self._timeout_s = store, size, timeout_s
        self._prefix = "shardwell"
        self._rounds = 0
        with _as_group_error():
            self._open_session()

    def all_gather(self, value: object) -> list[Any]:
        self._rounds += 1
        store, step = self._store, f"{self._prefix}/{self._rounds}"
        keys = self._keys(step)
        with _as_group_error():
            store.set(keys[self.rank], orjson.dumps(value).decode())
            self._wait(lambda: keys)
            values = [orjson.loads(content) for content in store.multi_get(keys)]
            if store.add(f"{step}/readers", 1) == self._size:
                for key in keys:  # they may hold tokens
                    store.delete_key(key)
                store.set(f"{step}/read", "")
            if self.rank == 0:  # which may host the store, and so must not exit before the others
                self._wait(lambda: [f"{step}/read"])
        return values

    def abort(self, cause: str) -> None:
        with suppress(RuntimeError):  # the store is gone, which the others notice too
            self._store.set(f"{self._prefix}/abort", f"rank {self.rank} failed: {cause}")

    def _open_session(self) -> None:
        """Agree on a prefix for keys that no earlier attempt of the job has used.

        torchrun may keep its store across restarts, and its nodes count restarts differently. So
        the prefix is a digest of a nonce from each rank. A rank that has read an old nonce arrives
        at a prefix under which some rank never appears, and reads again.
        """
        nonces = self._keys("shardwell/nonce")
        self._store.set(nonces[self.rank], secrets.token_hex(8))
        self._wait(lambda: nonces)

        def announce() -> list[str]:
            digest = hashlib.sha256(b"".join(self._store.multi_get(nonces))).hexdigest()
            self._prefix = f"shardwell/{digest[:16]}"
            keys = self._keys(f"{self._prefix}/joined")
            self._store.set(keys[self.rank], "")
            return keys

        self._wait(announce)

    def _keys(self, step: str) -> list[str]:
        return [f"{step}/{rank}" for rank in range(self._size)]

    def _wait(self, wanted_keys: Callable[[], list[str]]) -> None:
        """Poll until the keys exist. The store's own `wait` would not notice an abort or Ctrl-C."""
        deadline, pause_s = time.monotonic() + self._timeout_s, _PAUSE_MIN_S
        while not self._store.check(keys := wanted_keys()):
            if self._store.check([abort := f"{self._prefix}/abort"]):
                raise GroupError(self._store.get(abort).decode(), "member_lost")
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                who = f"ranks {late[:16]}" if len(keys) == self._size else "the other ranks"
                raise GroupError(
                    f"launch waited {self._timeout_s:g} s for {who}. Every rank must enter and "
                    "leave its block. If they are only slow, raise timeout_s",
                    "group_timeout",
                )
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _PAUSE_MAX_S)


@contextmanager
def _as_group_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the base of torch.distributed's errors
        cause = str(error).partition("\n")[0]
        raise GroupError(f"the job's rendezvous cannot be reached: {cause}") from error
