"""The form in which the log stores pending transactions. The expected JSON is the format."""

import json

import pytest

import shardwell as sw
from shardwell.protocol import resize_requests, shard_requests
from shardwell_server.coordinator.transaction import Transaction, TransactionOutcome
from shardwell_server.coordinator.transaction_format import decode_transaction, encode_transaction

SPEC = sw.SparseSpec("t", 4, sw.Adam(0.1))
TABLE_LOAD = shard_requests.TableLoad("t", SPEC, SPEC.optimizer, weights_only=False)
# Each command by its stored name, with the URL path under which release 0.2 stored it.
COMMANDS = {
    "AddPart": ("/v1/shard/add", shard_requests.AddPart(SPEC, "g")),
    "DropPart": ("/v1/shard/drop", shard_requests.DropPart("t")),
    "ConfigurePart": ("/v1/shard/configure", shard_requests.ConfigurePart("t", "g", sw.Adam(0.5))),
    "ShrinkPart": ("/v1/shard/shrink", shard_requests.ShrinkPart("t", "g", sw.Counts(), "id")),
    "ClearPart": ("/v1/shard/clear", shard_requests.ClearPart("t", "g", "id")),
    "StageImport": ("/v1/shard/stage-import", shard_requests.StageImport("i", "g", "t", "h", True)),
    "StageLoad": ("/v1/shard/stage", shard_requests.StageLoad("c", "s", "g", False, [TABLE_LOAD])),
    "CommitLoad": ("/v1/shard/commit", shard_requests.CommitLoad("g", True)),
    "DiscardLoad": ("/v1/shard/discard", shard_requests.DiscardLoad()),
    "ConfirmResize": ("/v1/shard/resize/confirm", resize_requests.ConfirmResize("r")),
    "EndResize": ("/v1/shard/resize/end", resize_requests.EndResize("r", True)),
}
SUCCESS = {"reply": {}, "problem": None}
FAILURE = {"reply": {}, "problem": sw.MemoryLimitError("full").to_problem().model_dump(mode="json")}


def command(name):
    return COMMANDS[name][1]


def in_version_2(name):
    return [COMMANDS[name][0], command(name).model_dump(mode="json")]


def version_2(**fields):
    """Return a transaction as release 0.2 stored it."""
    empty = dict.fromkeys(["trial", "last", "undo", "after_undo", "peers"])
    return {"id": "x", "subjects": ["t"], "resumes": True, "outcome": SUCCESS} | empty | fields


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_stored_under_its_name_and_read_under_its_old_path(name):
    transaction = Transaction.single_phase("x", "t", command(name))
    stored = json.loads(json.dumps(encode_transaction(transaction)))
    assert stored["commit"]["name"] == name
    assert decode_transaction(stored) == transaction
    assert decode_transaction(version_2(last=in_version_2(name))) == transaction


def test_every_field_of_a_transaction_is_stored():
    transaction = Transaction(
        id="r",
        subjects=["/layout"],
        prepare=resize_requests.ConfirmResize("r"),
        commit=resize_requests.EndResize("r", True),
        abort=[resize_requests.EndResize("r", False)],
        retries_prepare=False,
        outcome=TransactionOutcome({"peers": ["http://a"]}),
        peers=["http://a", "http://b"],
    )
    fields = {"term": None, "resize": "r"}
    stored = {
        "id": "r",
        "subjects": ["/layout"],
        "prepare": {"name": "ConfirmResize", "fields": fields},
        "commit": {"name": "EndResize", "fields": fields | {"is_committed": True}},
        "abort": [{"name": "EndResize", "fields": fields | {"is_committed": False}}],
        "phase": "prepare",
        "retries_prepare": False,
        "outcome": {"reply": {"peers": ["http://a"]}, "problem": None},
        "peers": ["http://a", "http://b"],
    }
    assert encode_transaction(transaction) == stored
    assert decode_transaction(stored) == transaction


@pytest.mark.parametrize(
    ("trial", "last", "outcome", "phase"),
    [
        ("StageImport", "CommitLoad", SUCCESS, "prepare"),
        (None, "CommitLoad", SUCCESS, "commit"),
        (None, "DiscardLoad", FAILURE, "abort"),
        (None, "DiscardLoad", None, "abort"),
    ],
)
def test_an_old_transaction_resumes_in_the_phase_that_it_had_reached(trial, last, outcome, phase):
    transaction = decode_transaction(
        version_2(
            trial=trial and in_version_2(trial),
            last=in_version_2(last),
            undo=in_version_2("DiscardLoad"),
            after_undo=in_version_2("DropPart"),
            resumes=False,
            outcome=outcome,
        )
    )
    assert (transaction.phase, transaction.retries_prepare) == (phase, False)
    assert transaction.prepare == (trial and command(trial))
    assert transaction.commit == (None if phase == "abort" else command("CommitLoad"))
    assert transaction.abort == [command("DiscardLoad"), command("DropPart")]
    assert encode_transaction(transaction)["outcome"] == outcome


def test_an_old_generation_loses_the_epoch_that_a_resize_had_appended():
    clear = ["/v1/shard/clear", {"term": None, "table": "t", "generation": "g.3", "id": "id"}]
    assert decode_transaction(version_2(last=clear)).commit == command("ClearPart")
