"""A shard's durable state other than its tables: a small key-value store, organized by topic.

It holds group membership, the coordinator's pending transactions, and the progress of long jobs.
Updates arrive only with committed records, so replay and replication reproduce them. All methods
run on the event loop.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from shardwell.protocol.limits import GROUPS_MAX, TABLES_MAX
from shardwell_server.shard.dedup import DedupTable
from shardwell_server.wal.entries import MetadataEntry

# Topics with one prefix, such as "group/a" and "group/b", form a family. When a family grows beyond
# this size, its least recently updated topic is evicted.
_FAMILY_SIZE_MAX = max(GROUPS_MAX, 2 * TABLES_MAX)
_DEDUP_TOPIC = "sessions"  # the stored topic under which a snapshot carries the dedup table


class MetadataStore:
    """JSON documents by topic and key. It also saves and restores the dedup table."""

    def __init__(self, dedup: DedupTable) -> None:
        self._dedup = dedup
        self._topics: OrderedDict[str, dict[str, dict[str, Any]]] = OrderedDict()

    def get_topic(self, topic: str) -> Mapping[str, dict[str, Any]]:
        """Return a topic's documents by key. An unknown topic has none."""
        return self._topics.get(topic, {})

    def apply(self, metadata: MetadataEntry) -> None:
        """Store a document or delete a topic. Only the commit pipeline calls this."""
        topic, key, content = metadata
        if key is None or content is None:
            self._topics.pop(topic, None)
        elif topic == _DEDUP_TOPIC:
            self._dedup.restore(key, content)
        else:
            is_new = topic not in self._topics
            self._topics.setdefault(topic, {})[key] = content
            self._topics.move_to_end(topic)
            family = self.topics_in_family(topic.partition("/")[0]) if is_new else []
            if len(family) > _FAMILY_SIZE_MAX:
                del self._topics[family[0]]

    def topics_in_family(self, name: str) -> list[str]:
        """Return the topics that start with `name/`, least recently updated first."""
        prefix = f"{name}/"
        return [topic for topic in self._topics if topic.startswith(prefix)]

    def __iter__(self) -> Iterator[MetadataEntry]:
        """Yield the entries that rebuild this store and the dedup table, for a snapshot."""
        topics = [*self._topics.items(), (_DEDUP_TOPIC, self._dedup.export_logged())]
        for topic, documents in topics:
            yield from (MetadataEntry(topic, key, content) for key, content in documents.items())

    def dedup_entries(self) -> list[MetadataEntry]:
        """Return the entries with which another shard can answer retries of this one's writes."""
        completed = self._dedup.export_completed()
        return [MetadataEntry(_DEDUP_TOPIC, client, state) for client, state in completed.items()]

    def clear(self) -> None:
        """Delete all topics, and empty the dedup table."""
        self._topics.clear()
        self._dedup.clear()
