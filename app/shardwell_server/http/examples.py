"""The public routes as `/docs` shows them: in sections, with examples that work in order.

They touch only a table, checkpoints and a channel whose names start with `example`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardwell.protocol import requests, resize_requests, retrieval, shard_requests
from shardwell.protocol.layout import ShardPlace

_NAME = "example"
_FIRST, _SECOND, _THIRD = (f"{_NAME}-{number}" for number in (1, 2, 3))


class Example(NamedTuple):
    """The example bodies of one route. `name` fills the parameter in its path, if it has one."""

    kind: type[requests.Request[Any]]
    bodies: Sequence[dict[str, Any]] = ()
    name: str = _NAME


def sections(place: ShardPlace) -> dict[str, list[Example]]:
    """Return the examples by section, with keys that the shard at `place` owns."""
    keys = [str(place.shard), str(place.shard + place.layout.count)]
    rows, tables = [[1, 2], [3, 4]], [{"table": _NAME}]
    spec = {"kind": "sparse", "dim": 2, "optimizer": {"kind": "sgd", "lr": 0.1}, "counts": {}}
    saves = [{"name": _FIRST}, {"name": _SECOND, "base": _FIRST}, {"name": _THIRD}]
    return {
        "tables": [
            Example(requests.CreateTable, [spec]),
            Example(requests.GetTable),
            Example(requests.Configure, [{"lr": 0.05}]),
            Example(requests.ListTables),
            Example(
                requests.Lookup,
                [{"keys": [7, "18446744073709551615"]}, {"slot": "user", "ids": ["ada", 42]}],
            ),
            Example(retrieval.Search, [{"queries": [[1, 0]], "k": 2, "exclude": [["7"]]}]),
            Example(requests.Shrink, [{"decay": 0.9}]),
            Example(requests.Clear, [{}]),
        ],
        "rows of this shard": [
            Example(requests.Set, [{"keys": keys, "values": rows}]),
            Example(requests.Push, [{"keys": keys, "values": rows}]),
            Example(requests.Pull, [{"keys": keys}]),
            Example(
                requests.Pushes, [{"pushes": tables, "arrays": {"0.keys": keys, "0.values": rows}}]
            ),
            Example(requests.Pulls, [{"pulls": tables, "arrays": {"0.keys": keys}}]),
            Example(requests.Scan, [{"rows": 100}]),
            Example(requests.DescribeRows, [{"seconds": 1}]),
            Example(requests.Delete, [{"keys": keys[:1]}]),
            Example(requests.OpenSession, [{}]),
        ],
        "checkpoints": [
            Example(requests.Save, [save | {"tables": [_NAME]} for save in saves]),
            Example(requests.ListCheckpoints),
            Example(requests.GetCheckpoint, name=_FIRST),
            Example(requests.VerifyCheckpoint, [{}], _FIRST),
            Example(requests.Load, [{"name": _FIRST}]),
        ],
        "releases": [
            Example(requests.Publish, [{"name": _FIRST}, {"name": _SECOND}]),
            Example(requests.ListReleases),
            Example(requests.Rollback, [{}]),
        ],
        "cluster": [
            Example(requests.GetCluster),
            Example(shard_requests.DescribeShard),
            Example(shard_requests.GetStanding),
            Example(resize_requests.Resize, [{"peers": list(place.layout.peers)}]),
            Example(resize_requests.CancelResize, [{}]),
        ],
        "deleting": [
            Example(requests.DropTable),
            Example(requests.DeleteCheckpoint, name=_THIRD),
            Example(requests.Prune, [{"pattern": f"{_NAME}-*", "keep": 1, "dry_run": True}]),
            Example(requests.Purge, [{}]),
        ],
    }
