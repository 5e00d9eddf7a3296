"""The requests by which a job holds a table lease, which makes it the only writer of its tables.

A table lease has nothing to do with the Kubernetes Lease that names a shard's primary. Each of the
job's processes chooses a random `token`, and sends these requests to every shard. Its writes carry
the token, which fences them: a shard refuses them once the token has left the lease.
"""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from shardwell.protocol.limits import TABLES_MAX
from shardwell.protocol.model import Model, Name
from shardwell.protocol.replies import Done, Reply
from shardwell.protocol.requests import Request, UInt63, Write

# What a recall is for. A holder writes its rows back for each. It must forget them for a "change",
# and give up its lease for a "revoke".
RecallKind = Literal["save", "change", "revoke"]


class Recalls(Reply):
    """The recalls of a table lease that are under way on this shard, by id."""

    recalls: dict[str, RecallKind]


class AcquireTables(Model, Write[Done]):
    """Lease tables on this shard, or join the lease of the same `job`.

    `tables` maps names to generations. `holder` names the job to operators and to other writers.
    The lease ends if one of the job's processes does not renew it for `duration_s`.
    """

    job: Name
    token: Name
    tables: Annotated[dict[Name, Name], Field(min_length=1, max_length=TABLES_MAX)]
    holder: Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]{1,200}$")]
    duration_s: Annotated[float, Field(ge=2, le=3600)]


class RenewTables(Model, Request[Recalls]):
    """Renew a table lease on this shard, and acknowledge the recalls that are `answered`.

    With `waits`, the reply is held for up to a second, until the recalls are other than those.
    """

    token: Name
    epoch: UInt63
    answered: Annotated[list[Name], Field(max_length=4 * TABLES_MAX)] = Field(default_factory=list)
    waits: bool = False


class ReleaseTables(Model, Request[Done]):
    """Take a token out of its table lease on this shard. The lease ends with its last token.

    With `ends_job`, the tokens of the job's other processes leave too.
    """

    token: Name
    epoch: UInt63
    ends_job: bool = False
