"""Where each request goes over HTTP. Clients and shards both work from this table."""

from typing import Any, NamedTuple

from shardwell.protocol import replies, requests

WRITE_ID_HEADER = "shardwell-write-id"


class Route(NamedTuple):
    method: str
    path: str
    reply: type[replies.Reply]
    binary: bool = False

    @property
    def parameter(self) -> str:
        """The field that travels in the path, if any."""
        return self.path.partition("{")[2].partition("}")[0]

    @property
    def has_body(self) -> bool:
        return self.method not in ("GET", "DELETE")


ROUTES: dict[type[requests.Request[Any]], Route] = {
    requests.Pull: Route("POST", "/v1/tables/{table}/pull", replies.Rows, binary=True),
    requests.Push: Route("POST", "/v1/tables/{table}/push", replies.Done, binary=True),
    requests.Set: Route("POST", "/v1/tables/{table}/set", replies.Done, binary=True),
    requests.GetCluster: Route("GET", "/v1/cluster", replies.ClusterInfo),
    requests.OpenSession: Route("PUT", "/v1/clients/{client}", replies.Done),
    requests.ListTables: Route("GET", "/v1/tables", replies.Tables),
    requests.GetTable: Route("GET", "/v1/tables/{table}", replies.TableStats),
    requests.CreateTable: Route("PUT", "/v1/tables/{table}", replies.Done),
    requests.Configure: Route("PATCH", "/v1/tables/{table}", replies.Done),
    requests.DropTable: Route("DELETE", "/v1/tables/{table}", replies.Done),
    requests.Save: Route("POST", "/v1/save", replies.Checkpoint),
    requests.Load: Route("POST", "/v1/load", replies.Loaded),
    requests.ListCheckpoints: Route("GET", "/v1/checkpoints", replies.Checkpoints),
    requests.DeleteCheckpoint: Route("DELETE", "/v1/checkpoints/{name}", replies.Done),
    requests.DescribeShard: Route("GET", "/v1/shard", replies.ShardInfo),
    requests.AddPart: Route("POST", "/v1/shard/add", replies.Done),
    requests.DropPart: Route("POST", "/v1/shard/drop", replies.Done),
    requests.ConfigurePart: Route("POST", "/v1/shard/configure", replies.Done),
    requests.SavePart: Route("POST", "/v1/shard/save", replies.SavedPieces),
    requests.StageLoad: Route("POST", "/v1/shard/stage", replies.Done),
    requests.CommitLoad: Route("POST", "/v1/shard/commit", replies.Done),
    requests.DiscardLoad: Route("POST", "/v1/shard/discard", replies.Done),
}
