"""What a `TableOptimizer` says when a loop asks for something that its tables do not do."""

import logging
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

Group = Mapping[str, Any]
_log = logging.getLogger("shardwell")


class Notices:
    """A loop may well mean these, so each is logged, and only once."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._logged: set[str] = set()
        self.accept_decays(groups)

    def tell_of_unzeroed(self, table: str) -> None:
        self._log_once(
            "the gradient of table %r was not zeroed after its last step. PyTorch would use it "
            "again, but a table forgets it. Call zero_grad",
            table,
        )

    def accept_decays(self, groups: Sequence[Group]) -> None:
        self._decays = [group.get("weight_decay") for group in groups]

    def compare_decays(self, groups: Sequence[Group]) -> None:
        before = self._decays
        self.accept_decays(groups)
        if before != self._decays:
            pairs = zip(groups, before, self._decays, strict=True)
            self._log_once(
                "a weight_decay that is set in a group does not reach table %r. Use its configure",
                next(group.get("table", "dense") for group, old, new in pairs if old != new),
            )

    def _log_once(self, message: str, table: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            _log.warning(message, table)


def log_if_first_rate_misleads(table: Group, dense: Group) -> None:
    has_lightning = not sys.modules.keys().isdisjoint(("lightning", "pytorch_lightning"))
    if has_lightning and dense.get("lr") not in (None, table["lr"]):
        _log.warning(
            "Lightning's fine-tuning works out a new group's rate from the first group's, which is "
            "%g for table %r, and not the dense optimizer's %g. Give it a rate of its own",
            table["lr"],
            table["table"],
            dense["lr"],
        )


def warn_of_cycled_momentum(table: str) -> None:
    warnings.warn(
        f"table {table!r} takes only its rate from a scheduler, and keeps its own betas. "
        "Give the scheduler cycle_momentum=False",
        stacklevel=1,
    )


def warn_of_tied_change(table: str) -> None:
    warnings.warn(
        f"several modules share table {table!r}, and its gradient was changed through a later one "
        "but not the first, which holds it. Give the tool the parameters of all of them",
        stacklevel=5,
    )
