"""Shardwell's exceptions, and their form on the wire (RFC 9457 problem documents)."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError


class Problem(BaseModel):
    """An RFC 9457 problem document. Programs should act on `code`, which is stable."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    shard: int | None = None
    url: str | None = None
    table: str | None = None  # the table that is lost or broken
    request_id: str | None = None


class ShardwellError(Exception):
    """The base of all errors, with a stable `code`.

    `shard` and `url` name any shard at fault, and `request_id` the request in the shards' logs.
    """

    request_id: str | None = None
    table: str | None = None
    retry_after_s = 0.0

    statuses: ClassVar[Mapping[str, int]] = {"internal": 500}  # code: HTTP status

    def __init__(
        self, detail: str, code: str | None = None, shard: int | None = None, url: str | None = None
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.code = code or next(iter(self.statuses))  # a class's first code is its default
        self.shard = shard
        self.url = url

    def __str__(self) -> str:
        if self.shard is None:
            return f"{self.url}: {self.detail}" if self.url else self.detail
        return f"shard {self.shard} ({self.url}): {self.detail}"

    def with_table(self, table: str) -> Self:
        self.table = table
        return self

    def to_problem(self) -> Problem:
        status = self.statuses.get(self.code, 500)
        return Problem(
            title=HTTPStatus(status).phrase,
            status=status,
            code=self.code,
            detail=self.detail,
            shard=self.shard,
            url=self.url,
            table=self.table,
        )


class InvalidInputError(ShardwellError, ValueError):
    """An argument or an input file is invalid. Nothing changed."""

    statuses: ClassVar = {
        "invalid_input": 422,
        "malformed_body": 400,
        "unsupported_version": 400,
        "cross_site": 403,
        "method_not_allowed": 405,
        "too_large": 413,
        "wrong_shard": 422,
        "bad_data": 422,
    }


class AccessError(ShardwellError):
    """The token is missing, wrong or lacks the scope, or the shard's certificate is not trusted."""

    statuses: ClassVar = {"unauthorized": 401, "forbidden": 403, "untrusted": 502}


class NotFoundError(ShardwellError):
    """There is no such table or checkpoint."""

    statuses: ClassVar = {"not_found": 404, "table_not_found": 404, "checkpoint_not_found": 404}


class ConflictError(ShardwellError):
    """The call conflicts with the current state of a table, a channel or the cluster."""

    statuses: ClassVar = {
        "spec_mismatch": 409,
        "nothing_to_save": 409,
        "write_abandoned": 409,
        "read_only": 409,
        "stale_term": 409,
        "published": 409,
        "channel_held": 409,
        "unsafe_release": 409,
        "resize_refused": 409,
        "resize_failed": 409,
        "table_leased": 409,
        "lease_expired": 409,
        "lease_revoked": 409,
        "job_conflict": 409,
    }


class ClusterError(ShardwellError):
    """A shard restarted empty, a table was replaced, or the URLs are not exactly one cluster's."""

    statuses: ClassVar = {
        "cluster_mismatch": 409,
        "table_lost": 409,
        "table_replaced": 409,
        "shards_disagree": 409,
        "unknown_client": 409,
        "load_not_staged": 409,
        "group_lost": 409,
        "resized": 409,
        "pull_moved": 502,  # not a 4xx, which would imply that the request's push was not applied
        "upgrade_needed": 409,
        "version_gone": 409,
        "job_lost": 409,
    }


class GroupError(ShardwellError):
    """Another rank died, left or did not arrive in time."""

    statuses: ClassVar = dict.fromkeys(
        (
            "member_lost",
            "member_left",
            "member_replaced",
            "group_timeout",
            "unread_messages",
            "stage_failed",
        ),
        409,
    )


class CheckpointError(ShardwellError):
    """A checkpoint cannot be written or trusted."""

    statuses: ClassVar = {
        "checkpoint_damaged": 422,
        "checkpoint_too_new": 422,
        "no_checkpoint_store": 409,
        "store_failed": 507,
    }


class MemoryLimitError(ShardwellError):
    """A shard has no memory for new rows. Nothing changed on it."""

    statuses: ClassVar[Mapping[str, int]] = {"out_of_memory": 507, "load_too_large": 507}


class DiskFullError(MemoryLimitError):
    """A shard cannot write to its data folder, so it refuses writes. Nothing changed on it."""

    statuses: ClassVar = {"disk_full": 507, "disk_failed": 507}


class UnavailableError(ShardwellError):
    """A shard did not answer in time. For a write, the message says if it may have been applied."""

    statuses: ClassVar = {
        "unreachable": 502,
        "busy": 503,
        "not_ready": 503,
        "not_primary": 503,
        "not_safe": 503,
        "request_timeout": 408,
        "still_running": 202,
    }


class PartialWriteError(ShardwellError):
    """A write was applied on the shards in `applied`, but not confirmed on the others.

    `failed` maps those to their errors. Sending the write again would apply it twice on `applied`.
    """

    statuses: ClassVar = {"partial_write": 502}
    applied: Sequence[int] = ()
    failed: Mapping[int, ShardwellError] = {}

    @classmethod
    def of(
        cls, applied: Sequence[int], failed: Mapping[int, ShardwellError]
    ) -> "PartialWriteError":
        causes = "; ".join(str(cause) for cause in failed.values())
        error = cls(
            f"the write was applied on shards {list(applied)} "
            f"but not confirmed on shards {list(failed)}: {causes}"
        )
        error.applied, error.failed = applied, failed
        first = next(iter(failed.values()))
        error.shard, error.url = first.shard, first.url
        return error

    def __str__(self) -> str:
        return self.detail


def loss_error(
    table: str, cause: str, shard: int | None = None, url: str | None = None
) -> ClusterError:
    """Build the error for a table of which a shard has lost some writes."""
    detail = (
        f"table {table!r} has lost writes: {cause}. Load it from a checkpoint, drop it, or "
        "go on with what is left by `shardwell accept-loss`"
    )
    return ClusterError(detail, "table_lost", shard, url).with_table(table)


# These codes mean that the request's keys are on another shard, so a retry here cannot succeed.
RELOCATED_CODES = ("resized", "wrong_shard", "pull_moved")

_ERROR_CLASSES: list[type[ShardwellError]] = [
    ShardwellError,
    *ShardwellError.__subclasses__(),
    DiskFullError,
]
_CLASS_BY_CODE = {
    code: error_class for error_class in _ERROR_CLASSES for code in error_class.statuses
}
STATUSES = {code: error_class.statuses[code] for code, error_class in _CLASS_BY_CODE.items()}


def from_problem(problem: Problem) -> ShardwellError:
    """Rebuild the exception that a problem document describes."""
    error_class = _CLASS_BY_CODE.get(problem.code, ShardwellError)
    error = error_class(problem.detail, problem.code, problem.shard, problem.url)
    error.request_id, error.table = problem.request_id, problem.table
    return error


# Replacements for pydantic's messages, by its error type.
_NEEDS_KIND = 'the value must be an object such as Adam() or Uniform(); in JSON, one with a "kind"'
_PLAIN_MESSAGES = {
    "union_tag_not_found": _NEEDS_KIND,
    "model_attributes_type": _NEEDS_KIND,
    "string_pattern_mismatch": "a name is 1 to 128 letters, digits and _.-, with no . or - first",
    "extra_forbidden": "there is no such setting",
}


def describe_errors(error: ValidationError) -> str:
    """Describe the first few validation errors, without the input, which may be megabytes long."""
    causes = [
        (
            ".".join(str(step)[:64] for step in failure["loc"]),
            _PLAIN_MESSAGES.get(failure["type"], failure["msg"]).removeprefix("Value error, "),
        )
        for failure in error.errors(include_url=False, include_input=False)[:3]
    ]
    return "; ".join(
        f"{location}: {message[:300]}" if location else message[:300]
        for location, message in causes
    )


def checkpoint_replaced(name: str) -> CheckpointError:
    detail = f"another save replaced checkpoint {name!r} while it was read: try again"
    return CheckpointError(detail, "store_failed")
