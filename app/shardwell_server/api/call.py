"""One HTTP request, as routes see it. The shard's own connections make these, and so does ASGI."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from shardwell.protocol.errors import InvalidInputError, Problem
from shardwell.protocol.routes import ADMIN

Headers = list[tuple[bytes, bytes]]


class Call(ABC):
    """`headers` are by their names in lower case. `size` is the body's, or None for chunks."""

    # What the gate and the route note about it, for the answer and the log.
    held = ADMIN
    operation = "other"
    is_routine = False
    subject: object = None
    error: Problem | None = None
    status = 500

    def __init__(
        self, method: str, headers: dict[bytes, bytes], size: int | None, client: str | None
    ) -> None:
        self.method = method
        self.headers = headers
        self.size = size
        self.client = client
        self.more_headers: Headers = []  # for whatever answer it gets

    @abstractmethod
    async def read(self, size: int) -> memoryview:
        """The whole body, which is refused if it has more than `size` bytes or is cut off."""

    @abstractmethod
    async def answer(self, status: int, media_type: bytes, parts: Sequence[memoryview]) -> None:
        """It returns once the socket has taken most of it."""


def too_large(limit_bytes: int) -> InvalidInputError:
    return InvalidInputError(f"the body is over the limit of {limit_bytes} bytes", "too_large")


def cut_off() -> InvalidInputError:
    return InvalidInputError("the body was cut off", "malformed_body")
