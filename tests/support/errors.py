"""Asserting on Shardwell's errors by their stable `code`, instead of by their wording."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from shardwell.protocol.errors import ShardwellError


@contextmanager
def raises_code(
    code: str, error_class: type[ShardwellError] = ShardwellError, *, match: str | None = None
) -> Iterator[pytest.ExceptionInfo[ShardwellError]]:
    """Expect an error with this code. `match` is for a name or value that the message must give."""
    with pytest.raises(error_class, match=match) as raised:
        yield raised
    assert raised.value.code == code, f"expected {code}, got {raised.value.code}: {raised.value}"
