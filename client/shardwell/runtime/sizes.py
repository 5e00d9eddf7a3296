"""Sizes of memory and disk, as people write them."""

from pydantic import ByteSize, TypeAdapter


def parse_size(text: str) -> int:
    """Return the bytes in a size such as 8Gi, as Kubernetes writes it, or 500MB.

    Raise a `ValueError` if it is none.
    """
    return int(TypeAdapter(ByteSize).validate_python(text.upper().removesuffix("B") + "B"))
