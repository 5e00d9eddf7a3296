"""What a shard remembers besides its tables: small documents, under keys of topics."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from shardwell.protocol.limits import GROUPS_MAX, TABLES_MAX
from shardwell_server.log.entries import Memo
from shardwell_server.shard.sessions import Sessions

# Topics such as "group/a" and "group/b" are a family, whose least recent goes beyond this many.
_FAMILY_MAX = max(GROUPS_MAX, 2 * TABLES_MAX)
_SESSIONS = "sessions"  # the topic under which a snapshot carries them


class Memos:
    """They change only with the records that carry them."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._topics: OrderedDict[str, dict[str, dict[str, Any]]] = OrderedDict()

    def of(self, topic: str) -> Mapping[str, dict[str, Any]]:
        return self._topics.get(topic, {})

    def keep(self, memo: Memo) -> None:
        topic, key, content = memo
        if key is None or content is None:
            self._topics.pop(topic, None)
        elif topic == _SESSIONS:
            self._sessions.recall(key, content)
        else:
            is_new = topic not in self._topics
            self._topics.setdefault(topic, {})[key] = content
            self._topics.move_to_end(topic)
            family = self.family(topic.partition("/")[0]) if is_new else []
            if len(family) > _FAMILY_MAX:
                del self._topics[family[0]]

    def family(self, name: str) -> list[str]:
        """Its topics, the least recent first."""
        prefix = f"{name}/"
        return [topic for topic in self._topics if topic.startswith(prefix)]

    def __iter__(self) -> Iterator[Memo]:
        """Those that would bring all of it back, the sessions included."""
        for topic, held in [*self._topics.items(), (_SESSIONS, self._sessions.remembered())]:
            yield from (Memo(topic, key, content) for key, content in held.items())

    def for_an_heir(self) -> list[Memo]:
        """What another shard needs to answer this one's clients, if they retry a write."""
        return [Memo(_SESSIONS, *each) for each in self._sessions.answered().items()]

    def clear(self) -> None:
        self._topics.clear()
        self._sessions.forget_all()
