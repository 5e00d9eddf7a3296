"""The flags of `serve`. Each can also be set by an environment variable, as SHARDWELL_PORT."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwell_server.cli.data_folders import DEFAULT_STORE


def _flag(name: str, help: str, **limits: Any) -> Any:
    return typer.Option(envvar=f"SHARDWELL_{name}", help=help, **limits)


Port = Annotated[int, _flag("PORT", "The port to listen on.", min=0, max=65535)]
Checkpoints = Annotated[
    str | None,
    _flag(
        "CHECKPOINTS",
        "A folder or s3://bucket/prefix, shared by all shards.",
        show_default=f"{DEFAULT_STORE}, for `up` or a lone shard",
    ),
]
DataDir = Annotated[
    Path | None,
    _flag(
        "DATA_DIR",
        "The folder for the write-ahead log and snapshots.",
        show_default="under shardwell-data",
    ),
]
InMemory = Annotated[
    bool,
    typer.Option(
        "--in-memory",
        envvar="SHARDWELL_IN_MEMORY",
        help="Keep no data folder. A restart then loses every unsaved write.",
    ),
]
AllowHost = Annotated[
    list[str] | None,
    _flag(
        "ALLOW_HOST", "A further host name, such as a proxy's, that a shard without tokens accepts."
    ),
]
Spill = Annotated[bool, _flag("SPILL", "Keep the rows beyond --max-memory in --data-dir.")]
MaxDisk = Annotated[
    str | None,
    _flag(
        "MAX_DISK",
        "The limit on a shard's spilled rows, such as 500Gi.",
        show_default="the disk's size",
    ),
]
Fsync = Annotated[
    Literal["always", "second"],
    _flag("FSYNC", "Sync the log before each acknowledgement, or once a second."),
]
SaveEvery = Annotated[
    float | None, _flag("SAVE_EVERY", "Seconds between scheduled saves.", min=0.1)
]
SaveName = Annotated[
    str, _flag("SAVE_NAME", "The name of scheduled saves, to which the time is added.")
]
Keep = Annotated[int, _flag("KEEP", "How many scheduled saves to keep.", min=1)]
Publish = Annotated[
    str | None, _flag("PUBLISH", "A channel to which scheduled saves are published.")
]
MaxMemory = Annotated[
    str | None,
    _flag(
        "MAX_MEMORY",
        "A shard's memory limit, such as 8Gi or 500MB.",
        show_default="the container's limit or memory.high, which the shards of `up` share",
    ),
]
Threads = Annotated[
    int | None,
    _flag(
        "THREADS",
        "How many cores one large request may use. Results do not depend on it.",
        min=1,
        max=256,
        show_default="all available",
    ),
]
Tokens = Annotated[
    Path | None, _flag("TOKENS", "A folder with the token files read, write and admin.")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    _flag("LOG_LEVEL", "At debug, pulls and pushes are logged too.", case_sensitive=False),
]
LogFormat = Annotated[
    Literal["auto", "json", "text"],
    _flag("LOG_FORMAT", "With auto, the log is text on a terminal, and JSON elsewhere."),
]


@dataclass(frozen=True)
class ServeFlags:
    """The command line as it was given. The hidden flags are for the launcher and for tests."""

    context: typer.Context
    shard: Annotated[
        int,
        _flag("SHARD", "This shard's number, from 0. A shard beyond the count is a spare.", min=0),
    ] = 0
    shards: Annotated[
        int | None,
        _flag("SHARDS", "How many shards there are.", min=1, show_default="the number of --peers"),
    ] = None
    peers: Annotated[
        str,
        _flag(
            "PEERS",
            "Every shard's URL, separated by commas, or one template with {shard}. "
            "Write a shard's two replicas as A|B.",
        ),
    ] = ""
    host: Annotated[str, _flag("HOST", "The address to listen on.")] = "127.0.0.1"
    port: Port = 8470
    checkpoints: Checkpoints = None
    data_dir: DataDir = None
    in_memory: InMemory = False
    spill: Spill = False
    max_disk: MaxDisk = None
    fsync: Fsync = "always"
    snapshot_after: Annotated[
        str,
        _flag(
            "SNAPSHOT_AFTER", "Take a snapshot when the log exceeds both this and the tables' size."
        ),
    ] = "1Gi"
    lease: Annotated[
        str | None,
        _flag("LEASE", "Run as one of two replicas, with the Kubernetes Lease <this>-<shard>."),
    ] = None
    lease_seconds: Annotated[
        int,
        _flag("LEASE_SECONDS", "Seconds without a renewal before the backup takes over.", min=2),
    ] = 5
    replica: Annotated[
        int, _flag("REPLICA", "Which of the shard's two URLs is this process's.", min=0, max=1)
    ] = 0
    save_every: SaveEvery = None
    save_name: SaveName = "auto"
    keep: Keep = 5
    publish: Publish = None
    read_only: Annotated[
        bool,
        _flag("READ_ONLY", "Serve a checkpoint and take no writes. Needs --channel or --follow."),
    ] = False
    channel: Annotated[str | None, _flag("CHANNEL", "The channel whose release is served.")] = None
    namespace: Annotated[str, _flag("NAMESPACE", "The namespace of --channel or --follow.")] = ""
    follow: Annotated[
        str | None, _flag("FOLLOW", "The checkpoint, or the scheduled saves, to serve.")
    ] = None
    quantize: Annotated[
        Literal["int8"] | None,
        _flag("QUANTIZE", "Keep sparse rows as 8-bit codes. Needs --read-only."),
    ] = None
    max_memory: MaxMemory = None
    threads: Threads = None
    tokens: Tokens = None
    no_auth: Annotated[
        bool,
        typer.Option(
            "--no-auth",
            envvar="SHARDWELL_NO_AUTH",
            help="Listen beyond loopback without --tokens, and so trust anyone who connects.",
        ),
    ] = False
    allow_host: AllowHost = None
    tls_cert: Annotated[Path | None, _flag("TLS_CERT", "This shard's TLS certificate.")] = None
    tls_key: Annotated[Path | None, _flag("TLS_KEY", "The private key of --tls-cert.")] = None
    ca: Annotated[Path | None, _flag("CA", "The CA of the other shards' certificates.")] = None
    request_timeout: Annotated[
        float, _flag("REQUEST_TIMEOUT", "Seconds in which a request must arrive.", min=0.1)
    ] = 30
    deadline: Annotated[
        float, _flag("DEADLINE", "Seconds for which a call to another shard is retried.", min=0.1)
    ] = 30
    store_deadline: Annotated[
        float, _flag("STORE_DEADLINE", "Seconds for which a request to S3 is retried.", min=1)
    ] = 270
    log_level: LogLevel = "info"
    log_format: LogFormat = "auto"
    launcher_socket: Annotated[int | None, typer.Option(hidden=True)] = None
    launcher_port: Annotated[int, typer.Option(hidden=True)] = 0
    cache_bytes: Annotated[int | None, typer.Option(hidden=True)] = None
    stock_http: Annotated[bool, typer.Option(hidden=True)] = False
