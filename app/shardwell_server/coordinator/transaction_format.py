"""The JSON in which the write-ahead log stores a pending `Transaction`.

A command is stored as its name in `_COMMANDS` and its fields. A class or its route may therefore be
renamed freely, but a change to its fields needs a conversion here.
"""

from typing import Any

from shardwell.protocol import resize_requests, shard_requests
from shardwell.protocol.model import Model
from shardwell.protocol.requests import Write
from shardwell_server.coordinator.transaction import Transaction, TransactionOutcome

JsonObject = dict[str, Any]

_COMMANDS: dict[str, type[Write[Any]]] = {
    "AddPart": shard_requests.AddPart,
    "DropPart": shard_requests.DropPart,
    "ConfigurePart": shard_requests.ConfigurePart,
    "ShrinkPart": shard_requests.ShrinkPart,
    "ClearPart": shard_requests.ClearPart,
    "AcceptPart": shard_requests.AcceptPart,
    "StageImport": shard_requests.StageImport,
    "StageLoad": shard_requests.StageLoad,
    "CommitLoad": shard_requests.CommitLoad,
    "DiscardLoad": shard_requests.DiscardLoad,
    "ConfirmResize": resize_requests.ConfirmResize,
    "EndResize": resize_requests.EndResize,
}
_NAMES = {command_type: name for name, command_type in _COMMANDS.items()}

# Data folders of version 2 name a command by the URL path that it had in Shardwell 0.2.
_NAMES_BY_VERSION_2_PATH = {
    "/v1/shard/add": "AddPart",
    "/v1/shard/drop": "DropPart",
    "/v1/shard/configure": "ConfigurePart",
    "/v1/shard/shrink": "ShrinkPart",
    "/v1/shard/clear": "ClearPart",
    "/v1/shard/stage-import": "StageImport",
    "/v1/shard/stage": "StageLoad",
    "/v1/shard/commit": "CommitLoad",
    "/v1/shard/discard": "DiscardLoad",
    "/v1/shard/resize/confirm": "ConfirmResize",
    "/v1/shard/resize/end": "EndResize",
}


def encode_transaction(transaction: Transaction) -> JsonObject:
    """Return the stored form of a transaction."""
    prepare, commit, outcome = transaction.prepare, transaction.commit, transaction.outcome
    return {
        "id": transaction.id,
        "subjects": transaction.subjects,
        "prepare": None if prepare is None else _encode_command(prepare),
        "commit": None if commit is None else _encode_command(commit),
        "abort": [_encode_command(command) for command in transaction.abort],
        "phase": transaction.phase,
        "retries_prepare": transaction.retries_prepare,
        "outcome": None if outcome is None else outcome.model_dump(mode="json"),
        "peers": transaction.peers,
    }


def decode_transaction(stored: JsonObject) -> Transaction:
    """Return the transaction that this release or an earlier one stored."""
    if "phase" not in stored:
        stored = _convert_version_2(stored)
    prepare, commit, outcome = stored["prepare"], stored["commit"], stored["outcome"]
    return Transaction(
        id=stored["id"],
        subjects=stored["subjects"],
        prepare=None if prepare is None else _decode_command(prepare),
        commit=None if commit is None else _decode_command(commit),
        abort=[_decode_command(command) for command in stored["abort"]],
        phase=stored["phase"],
        retries_prepare=stored["retries_prepare"],
        outcome=None if outcome is None else TransactionOutcome.model_validate(outcome),
        peers=stored["peers"],
    )


def _encode_command(command: Write[Any]) -> JsonObject:
    assert isinstance(command, Model)
    fields = command.model_dump(mode="json")
    return {"name": _NAMES[type(command)], "fields": fields}


def _decode_command(stored: JsonObject) -> Write[Any]:
    fields = {name: value for name, value in stored["fields"].items() if value is not None}
    return _COMMANDS[stored["name"]](**fields)


def _convert_version_2(stored: JsonObject) -> JsonObject:
    """Convert a transaction of Shardwell 0.2, which stored no phase.

    That release cleared `trial`, the prepare command, when it decided. To abort, it also copied
    `undo` over `last`, the commit command, and replaced the outcome by an error or by null.
    """
    prepare, commit, undo, after_undo = (
        _convert_version_2_command(stored[key]) for key in ("trial", "last", "undo", "after_undo")
    )
    outcome = stored["outcome"]
    if prepare is not None:
        phase = "prepare"
    elif outcome is not None and outcome["problem"] is None:
        phase = "commit"
    else:
        phase, commit = "abort", None
    return {
        "id": stored["id"],
        "subjects": stored["subjects"],
        "prepare": prepare,
        "commit": commit,
        "abort": [command for command in (undo, after_undo) if command is not None],
        "phase": phase,
        "retries_prepare": stored["resumes"],
        "outcome": outcome,
        "peers": stored["peers"],
    }


def _convert_version_2_command(stored: tuple[str, JsonObject] | None) -> JsonObject | None:
    if stored is None:
        return None
    path, fields = stored
    if fields.get(
        "generation"
    ):  # after a resize, Shardwell 0.2 appended "." and the layout's epoch
        fields = fields | {"generation": fields["generation"].partition(".")[0]}
    return {"name": _NAMES_BY_VERSION_2_PATH[path], "fields": fields}
