"""The messages between `launch` and the agent that runs one node's shards, as lines of JSON."""

from pydantic import ConfigDict, Field, JsonValue

from shardwell.protocol.errors import Problem
from shardwell.protocol.limits import SHARDS_MAX
from shardwell.protocol.model import Model

JOB_NAME_LENGTH_MAX = 64
JOB_NAME = rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{JOB_NAME_LENGTH_MAX - 1}}}"


class JobSettings(Model):
    """The arguments of `launch` on which all ranks agree.

    `command` is a digest of the command line if the job has only its default name, or else None.
    """

    model_config = ConfigDict(title="launch")

    name: str = Field(pattern=f"^{JOB_NAME}$")
    command: str | None
    shards_per_node: int = Field(ge=1, le=SHARDS_MAX, strict=True)
    checkpoints: str = Field(min_length=1)
    data_dir: str = Field(min_length=1)
    in_memory: bool
    save_every_s: float = Field(ge=0.1)
    max_memory: int | None = Field(ge=1)
    spill: bool


class AgentStart(Model):
    """The first line that an agent reads. `parent` is the id of the process that it ends with."""

    settings: JobSettings
    node: int
    nodes: int
    host: str
    parent: int


class Access(Model):
    """How a rank reaches the running cluster."""

    url: str
    token: str = Field(repr=False)


class AgentMessage(Model):
    """A line that an agent writes. Unless it has an `error`, the agent then reads one line.

    That line lists every agent's `value`, by node. If there is `access`, it comes only when all
    ranks have finished training. `notice` is for the user. `is_last` means that the agent exits.
    """

    value: JsonValue = None
    error: Problem | None = None
    access: Access | None = None
    notice: str | None = None
    is_last: bool = False
