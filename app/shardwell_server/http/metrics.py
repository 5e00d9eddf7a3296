"""The Prometheus metrics at `/metrics`; docs/monitoring.md lists them."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shardwell.protocol.errors import STATUSES
from shardwell.protocol.replies import DiskUse, ShardInfo
from shardwell_server.http.connection_budget import ConnectionBudget
from shardwell_server.node.node import Node

Gauge = tuple[str, str, float]  # the name without its prefix, the help text and the value

_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics(Collector):
    """Counts requests as they end, and reads all other values from the node when it is scraped."""

    def __init__(self, node: Node, connections: ConnectionBudget) -> None:
        self._node = node
        self._connections = connections
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        # A histogram per operation. The library's own would take two locks for each request.
        self._counts = defaultdict[str, list[int]](lambda: [0] * (len(_BUCKETS_S) + 1))
        self._seconds = defaultdict[str, float](float)
        self._created = time.time()
        self._refusals = Counter(
            "shardwell_refusals",
            "Refused requests, and failures of background work.",
            ["code"],
            registry=self.registry,
        )
        for code, status in STATUSES.items():
            if status >= 400:  # export a zero, or increase() would miss the first refusal
                self._refusals.labels(code)

    def observe(self, operation: str, seconds: float, code: str | None) -> None:
        """Count a finished request: its latency, or if it failed, its error's `code`."""
        if code is None:
            self._counts[operation][bisect_left(_BUCKETS_S, seconds)] += 1
            self._seconds[operation] += seconds
        else:
            self.refused(code)

    def refused(self, code: str) -> None:
        self._refusals.labels(code).inc()

    def collect(self) -> Iterator[Metric]:
        node = self._node
        while node.failures:  # background failures count as refusals, so the same alerts fire
            code, count = node.failures.popitem()
            self._refusals.labels(code).inc(count)
        info, lanes = node.status.describe(), node.service.lanes.values()
        gauges: list[Gauge] = [
            ("shard", "This shard's number.", info.shard),
            ("shards", "The number of shards in the cluster.", info.shards),
            (
                "ready",
                "Whether the kernels are compiled and the rows recovered.",
                node.availability.is_ready,
            ),
            ("memory_limit_bytes", "The value of --max-memory.", node.shard.memory.limit_bytes),
            ("rows_limit_bytes", "New rows are refused at this resident size.", info.limit_bytes),
            (
                "in_flight_bytes",
                "Memory reserved for requests in flight.",
                sum(lane.used_bytes for lane in lanes),
            ),
            (
                "queued_requests",
                "Requests that wait for memory.",
                sum(lane.waiting for lane in lanes),
            ),
            ("connections", "Open connections from clients and shards.", self._connections.count),
            (
                "connections_limit",
                "At this many, the least active are closed.",
                self._connections.limit,
            ),
            ("member", "Whether the shard is neither a spare nor retired.", info.place == "member"),
            (
                "damaged_tables",
                "Tables that have lost writes here, or have a damaged file.",
                sum(bool(part.loss or part.damaged_files) for part in info.tables.values()),
            ),
            ("resizing", "Whether the shard is in a resize.", info.resizing is not None),
            (
                "resize_copied",
                "The fraction of the shard's rows that a resize has scanned.",
                info.resizing.share_copied if info.resizing else 0,
            ),
        ]
        gauges += _replication_gauges(info)
        if info.shard == 0 and info.standing.role in ("single", "primary"):
            age_s = time.monotonic() - node.coordinator.checkpointed_at
            meaning = "Time since the last save or load, or else since the start."
            gauges.append(("checkpoint_age_seconds", meaning, round(age_s)))
            pending = len(node.coordinator.transactions.pending)
            gauges.append(("pending_changes", "Cluster transactions that are pending.", pending))
        if info.disk:
            yield from _spill_metrics(info.disk, info.free_disk_bytes or 0)
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"shardwell_{name}", meaning, value)
        build = {"version": info.release, "protocol": str(info.speaks)}
        yield InfoMetricFamily("shardwell_build", "The release of Shardwell.", build)
        yield from _table_metrics(info)
        keys = CounterMetricFamily(
            "shardwell_keys",
            "Keys pulled, and pushed or set, after the client has removed repeats.",
            labels=["operation"],
        )
        keys.add_metric(["pull"], info.keys_pulled)
        keys.add_metric(["push"], info.keys_pushed)
        meaning = "Scheduled saves that failed."
        failed = CounterMetricFamily("shardwell_failed_saves", meaning, node.failures.failed_saves)
        meaning = "Slow or idle callers that were disconnected to make room for others."
        yield CounterMetricFamily("shardwell_dropped_callers", meaning, self._connections.dropped)
        yield from (keys, failed, self._request_seconds())

    def _request_seconds(self) -> Metric:
        meaning = "Time from a successful request's head to the end of its answer."
        family = HistogramMetricFamily("shardwell_request_seconds", meaning, labels=["operation"])
        bounds = [*map(floatToGoString, _BUCKETS_S), "+Inf"]
        for operation, counts in self._counts.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([operation], buckets, self._seconds[operation])
            family.add_sample(f"{family.name}_created", {"operation": operation}, self._created)
        return family


def _replication_gauges(info: ShardInfo) -> list[Gauge]:
    status = info.standing
    gauges: list[Gauge] = [
        (
            "primary",
            "Whether this process takes its shard's writes.",
            status.role in ("single", "primary") and info.place == "member",
        ),
        ("records", "The number of the last record applied.", status.records),
    ]
    if status.log_bytes is not None:
        gauges.append(("log_bytes", "The log's size since the last snapshot.", status.log_bytes))
    if status.role in ("primary", "backup"):
        gauges += [
            ("term", "The Lease's term, as last seen.", status.term),
            ("backup_in_step", "Whether the backup could take over.", status.in_step),
            (
                "backup_lag_records",
                "On a primary, the records that its backup lacks.",
                status.lag_records,
            ),
        ]
    if status.role == "follower":
        meaning = "Whether the shard can load the checkpoint that it should serve."
        gauges.append(("serving_in_step", meaning, not status.problem))
    if status.lag_s is not None:
        gauges.append(
            (
                "serving_lag_seconds",
                "The age of the checkpoint served.",
                round(status.lag_s),
            )
        )
    return gauges


def _spill_metrics(disk: DiskUse, free_bytes: int) -> Iterator[Metric]:
    gauges = [
        ("spill_rows_in_memory", "Rows in the cache.", disk.rows_in_memory),
        ("spill_rows_on_disk", "Rows that are only on disk.", disk.rows_on_disk),
        ("spill_cache_bytes", "The cache's size.", disk.cache_bytes),
        ("spill_cache_limit_bytes", "The cache's size limit.", disk.cache_limit_bytes),
        ("spill_disk_bytes", "The size of the run files.", disk.used_bytes),
        ("spill_disk_free_bytes", "How much the run files may still grow.", free_bytes),
        ("spill_backlog_bytes", "Run files that await compaction.", disk.backlog_bytes),
    ]
    for name, meaning, value in gauges:
        yield GaugeMetricFamily(f"shardwell_{name}", meaning, value)
    for name, meaning, count in (
        ("keys_missed", "Pulled keys for which the disk was read.", disk.keys_missed),
        ("written_bytes", "Bytes written to run files.", disk.written_bytes),
    ):
        yield CounterMetricFamily(f"shardwell_spill_{name}", meaning, count)


def _table_metrics(info: ShardInfo) -> Iterator[Metric]:
    rows = GaugeMetricFamily("shardwell_table_rows", "Stored rows.", labels=["table", "kind"])
    size = GaugeMetricFamily("shardwell_table_bytes", "Rows and index.", labels=["table"])
    pulled, missing = (
        CounterMetricFamily(f"shardwell_table_keys_{name}", meaning, labels=["table"])
        for name, meaning in (
            ("pulled", "Keys pulled."),
            ("missing", "Keys pulled that had no row."),
        )
    )
    for name, part in info.tables.items():
        pulled.add_metric([name], part.pulled)
        missing.add_metric([name], part.pulled_missing)
        rows.add_metric([name, part.spec.kind], part.rows)
        size.add_metric([name], part.bytes)
    yield from (rows, size, pulled, missing)
