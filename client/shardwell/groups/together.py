"""Work whose failure on one rank is an error on all, so that none is left waiting."""

from collections.abc import Callable
from typing import Any

from shardwell.protocol.errors import ShardwellError


class Together:
    """Every rank enters it. One whose block raises keeps its error, and the others get `error`.

    `tell` says whether this rank failed and gives the ranks that did; `async with` awaits it.
    """

    def __init__(
        self, tell: Callable[[bool], Any], error: Callable[[list[int]], ShardwellError]
    ) -> None:
        self._tell = tell
        self._error = error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, own: BaseException | None, *__: object) -> None:
        if isinstance(own, Exception | None):  # Ctrl-C and cancellation wait for nobody
            self._conclude(own, self._tell(own is not None))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, _: object, own: BaseException | None, *__: object) -> None:
        if isinstance(own, Exception | None):
            self._conclude(own, await self._tell(own is not None))

    def _conclude(self, own: BaseException | None, failed: list[int]) -> None:
        if failed and own is None:
            raise self._error(failed)
