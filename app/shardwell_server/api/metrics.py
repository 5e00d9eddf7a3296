"""What `/metrics` shows; docs/operations.md lists it."""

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
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shardwell.protocol.errors import STATUSES
from shardwell_server.node.node import Node

_BUCKETS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Metrics(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        # By operation. The library's own histogram takes two locks for each request.
        self._counts = defaultdict[str, list[int]](lambda: [0] * (len(_BUCKETS_S) + 1))
        self._seconds = defaultdict[str, float](float)
        self._created = time.time()
        self._refusals = Counter(
            "shardwell_refusals", "Requests that were not done.", ["code"], registry=self.registry
        )
        for code, status in STATUSES.items():
            if status >= 400:  # from zero, or increase() would miss the first
                self._refusals.labels(code)

    def observe(self, operation: str, seconds: float, code: str | None) -> None:
        if code is None:
            self._counts[operation][bisect_left(_BUCKETS_S, seconds)] += 1
            self._seconds[operation] += seconds
        else:
            self.refused(code)

    def refused(self, code: str) -> None:
        self._refusals.labels(code).inc()

    def collect(self) -> Iterator[Metric]:
        node = self._node
        while node.failures:  # of its own work, which the same alerts watch
            code, count = node.failures.popitem()
            self._refusals.labels(code).inc(count)
        info = node.describe()
        gauges: list[tuple[str, str, float]] = [
            ("shard", "This shard's number.", info.shard),
            ("shards", "The number of shards in the cluster.", info.shards),
            ("ready", "Whether the kernels are compiled.", node.is_ready),
            ("memory_limit_bytes", "The value of --max-memory.", node.memory.limit_bytes),
            ("rows_limit_bytes", "New rows are refused at this resident size.", info.limit_bytes),
            ("in_flight_bytes", "Bodies and answers being held.", node.memory.in_flight_bytes),
        ]
        gauges += [
            ("member", "Whether it is neither a spare nor retired.", info.place == "member"),
            ("resizing", "Whether it is in a resize.", info.resizing is not None),
            (
                "resize_copied",
                "The share of its rows that a resize has passed.",
                info.resizing.share_copied if info.resizing else 0,
            ),
        ]
        standing = info.standing
        gauges += [
            (
                "primary",
                "Whether it is the one that takes its shard's writes.",
                standing.role in ("single", "primary") and info.place == "member",
            ),
            ("records", "The writes that it has applied, ever.", standing.records),
        ]
        if standing.log_bytes is not None:
            gauges.append(("log_bytes", "The log since the last snapshot.", standing.log_bytes))
        if standing.role in ("primary", "backup"):
            gauges += [
                ("term", "The Lease's term, as last seen.", standing.term),
                ("backup_in_step", "Whether the backup could take over.", standing.in_step),
                (
                    "backup_lag_records",
                    "On a primary, what its backup lacks.",
                    standing.lag_records,
                ),
            ]
        if standing.role == "follower":
            meaning = "Whether it can move to the checkpoint that it is to serve."
            gauges.append(("serving_in_step", meaning, not standing.problem))
        if standing.lag_s is not None:
            gauges.append(
                ("serving_lag_seconds", "The age of the checkpoint served.", round(standing.lag_s))
            )
        if disk := info.disk:
            gauges += [
                ("spill_rows_in_memory", "Rows in the cache.", disk.rows_in_memory),
                ("spill_rows_on_disk", "Rows that are only on disk.", disk.rows_on_disk),
                ("spill_cache_bytes", "The cache's size.", disk.cache_bytes),
                ("spill_cache_limit_bytes", "The size that it may have.", disk.cache_limit_bytes),
                ("spill_disk_bytes", "The files of rows.", disk.used_bytes),
                ("spill_disk_free_bytes", "What they may grow by.", info.free_disk_bytes or 0),
                ("spill_backlog_bytes", "The files that are due to be merged.", disk.backlog_bytes),
            ]
            for name, meaning, count in (
                ("keys_missed", "Pulled keys for which the disk was read.", disk.keys_missed),
                ("written_bytes", "Written to files of rows.", disk.written_bytes),
            ):
                yield CounterMetricFamily(f"shardwell_spill_{name}", meaning, count)
        if info.shard == 0 and standing.role in ("single", "primary"):
            age_s = time.monotonic() - node.coordinator.checkpointed_at
            meaning = "Time since the last save or load, or else since the start."
            gauges.append(("checkpoint_age_seconds", meaning, round(age_s)))
            pending = len(node.coordinator.intents.pending)
            gauges.append(
                ("pending_changes", "Changes to the cluster that are under way.", pending)
            )
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"shardwell_{name}", meaning, value)
        rows = GaugeMetricFamily("shardwell_table_rows", "Stored rows.", labels=["table", "kind"])
        size = GaugeMetricFamily("shardwell_table_bytes", "Rows and index.", labels=["table"])
        pulled, missing = (
            CounterMetricFamily(f"shardwell_table_keys_{name}", meaning, labels=["table"])
            for name, meaning in (("pulled", "Keys pulled."), ("missing", "Of those, with no row."))
        )
        for name, part in info.tables.items():
            pulled.add_metric([name], part.pulled)
            missing.add_metric([name], part.pulled_missing)
            rows.add_metric([name, part.spec.kind], part.rows)
            size.add_metric([name], part.bytes)
        keys = CounterMetricFamily("shardwell_keys", "Keys served.", labels=["operation"])
        keys.add_metric(["pull"], info.keys_pulled)
        keys.add_metric(["push"], info.keys_pushed)
        meaning = "Scheduled saves that failed."
        failed = CounterMetricFamily("shardwell_failed_saves", meaning, node.failed_saves)
        yield from (rows, size, keys, failed, pulled, missing, self._request_seconds())

    def _request_seconds(self) -> Metric:
        meaning = "Time from a request's head to the end of its answer."
        family = HistogramMetricFamily("shardwell_request_seconds", meaning, labels=["operation"])
        bounds = [*map(floatToGoString, _BUCKETS_S), "+Inf"]
        for operation, counts in self._counts.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([operation], buckets, self._seconds[operation])
            family.add_sample(f"{family.name}_created", {"operation": operation}, self._created)
        return family
