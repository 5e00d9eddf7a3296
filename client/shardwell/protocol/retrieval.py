"""The requests and replies of top-K search and of sampling."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from shardwell.protocol.arrays import PlainArray, is_finite
from shardwell.protocol.limits import (
    KEYS_PER_REQUEST_MAX,
    SEARCH_K_MAX,
    SEARCH_QUERIES_MAX,
    SEARCH_VALUES_MAX,
)
from shardwell.protocol.model import Model, Name
from shardwell.protocol.replies import ArrayReply
from shardwell.protocol.requests import KeyArray, Request, UInt63, ValueArray

Metric = Literal["dot", "cosine"]
Power = Annotated[float, Field(ge=0, le=4)]
SampleSize = Annotated[int, Field(ge=0, le=KEYS_PER_REQUEST_MAX)]


def _check_flat(keys: KeyArray) -> KeyArray:
    if keys.ndim != 1:
        raise ValueError("the keys must be a flat list")
    return keys


FlatKeys = Annotated[KeyArray, AfterValidator(_check_flat)]


class SearchReply(ArrayReply):
    """For each query, the `keys` of the best rows and their `scores`, the best first.

    In JSON the keys are strings. A short answer is padded with the key 2**64 - 1 and the score
    "-Infinity". A read-only shard sets `version` to the checkpoint that the rows come from.
    """

    keys: PlainArray
    scores: PlainArray
    version: str | None = None


class _Queries(Model, Request[SearchReply]):
    table: Name
    queries: ValueArray
    k: Annotated[int, Field(ge=1, le=SEARCH_K_MAX)] = 10
    metric: Metric = "dot"
    among: FlatKeys | None = None

    @model_validator(mode="after")
    def _check_queries(self) -> Self:
        if self.queries.ndim != 2:
            raise ValueError(f"queries must have the shape (n, dim), not {self.queries.shape}")
        if len(self.queries) > SEARCH_QUERIES_MAX:
            raise ValueError(f"a search is limited to {SEARCH_QUERIES_MAX} queries")
        if self.queries.size > SEARCH_VALUES_MAX:
            raise ValueError(f"a search's queries are limited to {SEARCH_VALUES_MAX} values in all")
        if len(self.queries) * self.k > KEYS_PER_REQUEST_MAX:
            raise ValueError(f"k times the number of queries is limited to {KEYS_PER_REQUEST_MAX}")
        if not is_finite(self.queries):
            number = np.isfinite(self.queries).all(axis=1).argmin()
            raise ValueError(f"query {number} holds NaN or infinity")
        return self

    @property
    def answer_bytes(self) -> int:
        return 12 * len(self.queries) * self.k  # a key and a score for each result


class Search(_Queries):
    """Find the `k` rows of all shards that have the highest score with each of the `queries`.

    `exclude` has, for each query, a list of keys to leave out. With `among`, only those keys count.
    """

    exclude: Annotated[list[FlatKeys], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _check_exclude(self) -> Self:
        if self.exclude is not None and len(self.exclude) != len(self.queries):
            lists, queries = len(self.exclude), len(self.queries)
            raise ValueError(f"exclude has {lists} lists of keys, for {queries} queries")
        if sum(keys.size for keys in self.exclude or ()) > KEYS_PER_REQUEST_MAX:
            raise ValueError(f"exclude is limited to {KEYS_PER_REQUEST_MAX} keys in all")
        return self


class SearchPart(_Queries):
    """Search this shard's rows. Query `n` leaves out the next `excluded_counts[n]` of `excluded`.

    A read-only shard reads the version whose id is `version`, and replies with the id that it read.
    """

    generation: Name | None = None
    read_id: Name = Field(kw_only=True)  # the same in every poll for one result
    excluded: FlatKeys = Field(kw_only=True)
    excluded_counts: PlainArray = Field(kw_only=True)
    version: str | None = None

    @model_validator(mode="after")
    def _check_excluded(self) -> Self:
        counts = self.excluded_counts
        if (
            (counts.dtype, counts.shape) != (np.dtype(np.int64), (len(self.queries),))
            or not ((counts >= 0) & (counts <= self.excluded.size)).all()
            or counts.sum() != self.excluded.size
        ):
            raise ValueError("excluded_counts must divide the excluded keys among the queries")
        return self


class SampleReply(ArrayReply):
    """The drawn `keys`, their `weights`, and the `total` weight of the shard's rows."""

    keys: PlainArray
    weights: PlainArray
    total: float


class SamplePart(Model, Request[SampleReply]):
    """Draw keys from this shard, with replacement. A key's weight is its shows to the `power`."""

    table: Name
    generation: Name
    read_id: Name  # the same in every poll for one result
    count: SampleSize
    power: Power
    seed: UInt63
