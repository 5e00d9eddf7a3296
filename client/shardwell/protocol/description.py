"""Statistics of a table's rows, which each shard computes for its share and the client sums."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PlainSerializer

from shardwell.protocol.chunks import Chunk
from shardwell.protocol.counts import IDLE, SHOWS
from shardwell.protocol.replies import PAIR, Reply

_MOST_SHOWN = 10
_BINS_PER_DOUBLING = 4
_IDLE_MAX = 100

_Key = Annotated[int, PlainSerializer(str, when_used="json")]  # JavaScript rounds large numbers


class Description(Reply):
    """Statistics of `examined` of a table's `rows`, which are an unbiased sample or all.

    `norms` is a histogram of 2-norms, as each bin's lower bound and count, with four bins per
    doubling. `idle` is one of the periods between shrinks since the last push, capped at 100.
    `most_shown` pairs keys with their shows. `pulled` counts the keys pulled since the shards
    started, and `pulled_missing` those without a row.
    """

    rows: int = 0
    examined: int = 0
    non_finite: int = 0
    norms: list[Annotated[tuple[float, int], PAIR]] = Field(default_factory=list)
    idle: list[Annotated[tuple[int, int], PAIR]] = Field(default_factory=list)
    most_shown: list[Annotated[tuple[_Key, float], PAIR]] = Field(default_factory=list)
    pulled: int = 0
    pulled_missing: int = 0

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        with np.errstate(all="ignore"):
            norms = np.sqrt(np.einsum("ij,ij->i", chunk.weights, chunk.weights, dtype=np.float64))
            finite = norms[np.isfinite(norms)]
            bins = np.floor(np.log2(finite) * _BINS_PER_DOUBLING) / _BINS_PER_DOUBLING
        fields = {"norms": _histogram(np.exp2(bins)), "non_finite": norms.size - finite.size}
        if chunk.counts.size:
            shows = chunk.counts[:, SHOWS]
            top = np.argpartition(-shows, min(_MOST_SHOWN, shows.size - 1))[:_MOST_SHOWN]
            fields["most_shown"] = list(
                zip(chunk.keys[top].tolist(), shows[top].tolist(), strict=True)
            )
            fields["idle"] = _histogram(
                np.minimum(chunk.counts[:, IDLE], _IDLE_MAX).astype(np.int64)
            )
        return cls(examined=norms.size, **fields)

    @classmethod
    def sum(cls, parts: Sequence[Self]) -> Self:
        summed_fields = ("rows", "examined", "non_finite", "pulled", "pulled_missing")
        norms = sum((Counter(dict(part.norms)) for part in parts), Counter[float]())
        idle = sum((Counter(dict(part.idle)) for part in parts), Counter[int]())
        shown = [pair for part in parts for pair in part.most_shown]
        return cls(
            **{name: sum(getattr(part, name) for part in parts) for name in summed_fields},
            norms=sorted(norms.items()),
            idle=sorted(idle.items()),
            most_shown=heapq.nlargest(_MOST_SHOWN, shown, key=lambda pair: pair[::-1]),
        )

    @property
    def missing_share(self) -> float | None:
        """The fraction of pulled keys that had no row, or None before any pull."""
        return self.pulled_missing / self.pulled if self.pulled else None

    def norm_at(self, share: float) -> float | None:
        """Estimate a quantile of the finite rows' norms. A `share` of 0.5 gives the median."""
        if not self.norms:
            return None
        norms, rows = np.array(self.norms).T
        bin_number = np.searchsorted(rows.cumsum(), share * rows.sum())
        return float(norms[bin_number] * 2 ** (0.5 / _BINS_PER_DOUBLING))

    def __repr__(self) -> str:
        facts = [f"{self.examined:,} of {self.rows:,} rows examined"]
        if self.norms:
            spread = "/".join(f"{self.norm_at(share):.3g}" for share in (0.01, 0.5, 0.99))
            facts.append(f"norms {spread} at 1/50/99%")
        facts.append(f"{self.non_finite:,} not finite")
        if self.missing_share is not None:
            facts.append(f"{self.missing_share:.1%} of pulled keys had no row")
        return f"<Description: {', '.join(facts)}>"


def _histogram(values: np.ndarray) -> list[tuple[float, int]]:
    distinct, counts = np.unique(values, return_counts=True)
    return list(zip(distinct.tolist(), counts.tolist(), strict=True))
