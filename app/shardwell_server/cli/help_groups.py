"""Sorts the flags of the larger commands into the groups that their --help shows."""

from typing import Any

from typer.core import TyperGroup, TyperOption

# A flag is in the same group in every command. One that is not listed stays under "Options".
_FLAGS_BY_GROUP = {
    "Cluster": "url namespace shard shards peers host port",
    "Data": "data test format slots label numeric categorical ignore lists",
    "Model and training": "factors epochs batch lr seed dtype transfer cache",
    "Several trainers": "trainers mode rank geo-steps geo-deltas",
    "Durability": "data-dir in-memory fsync snapshot-after",
    "Checkpoints": "checkpoints save-every save-name keep publish name from resume replace "
    "save-steps",
    "Memory and disk": "max-memory spill max-disk threads",
    "Security": "tokens no-auth allow-host tls-cert tls-key ca",
    "Serving": "read-only channel follow quantize",
    "Replicas": "lease lease-seconds replica",
    "Timeouts": "deadline request-timeout store-deadline",
    "Logs": "log-level log-format",
}
_GROUP_OF = {
    f"--{flag}": group for group, flags in _FLAGS_BY_GROUP.items() for flag in flags.split()
}
_ORDER = [None, *_FLAGS_BY_GROUP]
_LARGE_COMMANDS = ("serve", "up", "train")


class MainCommand(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name in _LARGE_COMMANDS:
            parameters = self.commands[name].params
            for option in parameters:
                if isinstance(option, TyperOption):
                    option.rich_help_panel = _GROUP_OF.get(option.opts[0])
                    # Every flag of `serve` has a variable, and their names would fill the page.
                    option.show_envvar = name != "serve"
            parameters.sort(key=lambda option: _ORDER.index(_GROUP_OF.get(option.opts[0])))
