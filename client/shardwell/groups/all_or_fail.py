"""Turns a failure on one rank into an error on all ranks, so that none is left waiting."""

from collections.abc import Callable
from typing import Any

from shardwell.protocol.errors import ShardwellError


class AllOrFail:
    """A context manager that every rank enters, and that raises on all ranks if any block fails.

    A rank whose block raised keeps its exception. The others raise `make_error(failed_ranks)`.
    `gather_failures` is a collective call: it takes whether this rank failed, and returns the ranks
    that did. Under `async with`, its result is awaited.
    """

    def __init__(
        self,
        gather_failures: Callable[[bool], Any],
        make_error: Callable[[list[int]], ShardwellError],
    ) -> None:
        self._gather_failures = gather_failures
        self._make_error = make_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if isinstance(error, Exception | None):  # Ctrl-C or cancellation must not wait
            self._raise_if_others_failed(error, self._gather_failures(error is not None))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if isinstance(error, Exception | None):
            self._raise_if_others_failed(error, await self._gather_failures(error is not None))

    def _raise_if_others_failed(self, error: BaseException | None, failed: list[int]) -> None:
        if failed and error is None:
            raise self._make_error(failed)
