"""Translates names between a client's namespace and the shard's one flat set of names.

A shard knows table `emb` of namespace `exp` as `emb@exp`, and likewise groups, checkpoints and
channels. Names in a request are qualified as it comes in, and names in its reply are unqualified.
A client cannot qualify a name itself, except to read another namespace's checkpoint. Shards call
each other in the namespace `*`, in which nothing is translated or hidden. The requests that only
shards send carry qualified names or act on the whole shard, and so are refused in any other.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from shardwell.protocol import (
    admin_requests,
    lease_requests,
    replies,
    requests,
    resize_requests,
    shard_requests,
)
from shardwell.protocol.bundles import Bundle, PullBundle, PushBundle, SetBundle, StepBundle
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import EVERY_NAMESPACE, Model, qualified, split_name
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.runtime.cache import BoundedCache
from shardwell_server.service.requests import MultiPush

Q = TypeVar("Q", bound=requests.Request[Any])
P = TypeVar("P", replies.TablePart, replies.TableStats)

_AT = ord("@")
_NAME_FIELDS = ("table", "into", "group", "base", "channel", "pattern")
# The field `name` of these requests is a checkpoint's.
_READ_CHECKPOINT = (
    requests.Load,
    requests.GetCheckpoint,
    requests.VerifyCheckpoint,
    requests.ReadAttachment,
)
_WRITE_CHECKPOINT = (requests.Save, requests.DeleteCheckpoint, requests.Attach, requests.Publish)
_READ_FILE = (admin_requests.ReadManifest, admin_requests.ReadSavedFile)
_BETWEEN_SHARDS = (
    shard_requests.Command,
    shard_requests.CompareMarks,
    shard_requests.Replicate,
    resize_requests.TakeLayout,
    resize_requests.MoveRows,
    resize_requests.MoveMemos,
    resize_requests.MoveMessage,
)
_qualified_plans = BoundedCache[tuple[Plan, str], Plan](PLANNED_TABLES_MAX)


def qualify_name(name: str, namespace: str) -> str:
    if namespace == EVERY_NAMESPACE:
        return name
    if "@" in name:
        raise InvalidInputError(f"{name!r} is not a name: @ only says whose checkpoint to read")
    return qualified(name, namespace)


def qualify_request(request: Q, namespace: str) -> Q:
    """Return the request with its names qualified. The argument is not modified."""
    if namespace == EVERY_NAMESPACE or (not namespace and _is_plain_pull_or_push(request)):
        return request
    if isinstance(request, Model):
        if isinstance(request, _BETWEEN_SHARDS):
            raise InvalidInputError(f"only shards send this, in the namespace {EVERY_NAMESPACE}")
        changes = _qualified_fields(request, namespace)
        return request.model_copy(update=changes) if changes else request
    return _qualified_bundles(request, namespace)


def unqualify_reply(reply: Any, namespace: str) -> Any:
    """Return the reply with its names unqualified, and without those of other namespaces."""
    if namespace == EVERY_NAMESPACE or not isinstance(reply, replies.Reply):
        return reply
    changes: dict[str, Any] = {}
    match reply:
        case replies.ShardInfo() | replies.Tables():
            tables = _select_namespace(reply.tables, namespace)
            changes["tables"] = {name: _renamed(table, name) for name, table in tables.items()}
        case replies.TableStats():
            return _renamed(reply, _unqualified(reply.spec.name))
        case replies.Checkpoints():
            by_name = {checkpoint.name: checkpoint for checkpoint in reply.checkpoints}
            changes["checkpoints"] = [
                unqualify_reply(checkpoint, namespace)
                for checkpoint in _select_namespace(by_name, namespace).values()
            ]
            changes["unreadable"] = _select_namespace(reply.unreadable, namespace)
        case replies.Checkpoint():
            fields = "name", "base", "root", "kept_as"
            changes = {field: _unqualified(getattr(reply, field)) for field in fields}
        case replies.Release():
            changes["name"] = _unqualified(reply.name)
            changes["withdrawn"] = [
                unqualify_reply(release, namespace) for release in reply.withdrawn
            ]
        case replies.WithdrawnRelease():
            changes["name"] = _unqualified(reply.name)
        case replies.Releases():
            changes["releases"] = [
                unqualify_reply(release, namespace) for release in reply.releases
            ]
        case admin_requests.Channels():
            changes["channels"] = {
                name: unqualify_reply(releases, namespace)
                for name, releases in _select_namespace(reply.channels, namespace).items()
            }
            changes["unreadable"] = _select_namespace(reply.unreadable, namespace)
        case replies.PruneReply():
            changes["names"] = list(map(_unqualified, reply.names))
        case replies.LoadReply():
            changes["tables"] = list(map(_unqualified, reply.tables))
            changes["reset"] = list(map(_unqualified, reply.reset))
            changes["resized"] = _select_namespace(reply.resized, namespace)
    return reply.model_copy(update=changes) if changes else reply


def _is_plain_pull_or_push(request: object) -> bool:
    """Return whether this is a pull or push that names no namespace, as nearly all requests are."""
    if type(request) is PullBundle:
        return _AT not in request.bundle.plan.text
    if type(request) is PushBundle and _AT not in request.bundle.plan.text:
        return request.then_pull is None or _AT not in request.then_pull.plan.text
    return False


def _qualified_fields(request: Model, namespace: str) -> dict[str, Any]:
    """Return the new values of the fields that qualifying changes."""

    def qualify(name: str) -> str:
        return qualify_name(name, namespace)

    fields = vars(request)
    changes: dict[str, Any] = {key: qualify(fields[key]) for key in _NAME_FIELDS if fields.get(key)}
    match request:
        case requests.CreateTable():
            changes["spec"] = request.spec.model_copy(update={"name": qualify(request.table)})
        case lease_requests.AcquireTables():
            changes["job"] = qualify(request.job)
            changes["tables"] = {qualify(name): held for name, held in request.tables.items()}
        case requests.Save():
            changes["tables"] = request.tables and list(map(qualify, request.tables))
            for piece in chain.from_iterable(request.attachments.values()):
                if piece.folder and split_name(piece.folder[0]).namespace != namespace:
                    raise InvalidInputError("an attachment was uploaded in another namespace")
        case shard_requests.DescribeNamespace():
            changes["namespace"] = namespace
        case requests.Scan() if request.since is not None:
            changes["since"] = _checkpoint_to_read(request.since, namespace)
        case requests.Prune():
            changes["namespaces"] = None
        case requests.Load():
            changes["namespace"] = namespace
            for key in ("targets", "keep_specs"):
                changes[key] = fields[key] and list(map(qualify, fields[key]))
    if isinstance(request, _READ_CHECKPOINT):
        changes["name"] = _checkpoint_to_read(request.name, namespace)
    elif isinstance(request, _WRITE_CHECKPOINT + _READ_FILE):
        changes["name"] = qualify(request.name)
    return {key: value for key, value in changes.items() if value != fields[key]}


def _checkpoint_to_read(name: str, namespace: str) -> str:
    """Qualify a name, unless it has a namespace. "day-1@" is in the default namespace."""
    return name.removesuffix("@") if "@" in name else qualify_name(name, namespace)


def _qualified_bundles(request: Q, namespace: str) -> Q:
    """Return a copy of a request that carries bundles, with qualified plans."""
    if isinstance(request, MultiPush):
        bundles = [_qualified_bundle(bundle, namespace) for bundle in request.bundles]
        request = replace(request, bundles=bundles)
    elif isinstance(request, PullBundle | PushBundle | SetBundle | StepBundle):
        request = replace(request, bundle=_qualified_bundle(request.bundle, namespace))
    if isinstance(request, PushBundle | MultiPush) and request.then_pull is not None:
        request.then_pull = _qualified_bundle(request.then_pull, namespace)
    if isinstance(request, StepBundle):
        request.step = qualify_request(request.step, namespace)
    return request


def _qualified_bundle(bundle: Bundle, namespace: str) -> Bundle:
    if not namespace and _AT not in bundle.plan.text:
        return bundle
    if (plan := _qualified_plans.get(key := (bundle.plan, namespace))) is None:
        tables = [
            planned._replace(table=qualify_name(planned.table, namespace))
            for planned in bundle.plan.tables
        ]
        plan = _qualified_plans.put(key, Plan(tables), 1 + len(tables))
    return replace(bundle, plan=plan)


def _select_namespace(by_name: Mapping[str, Any], namespace: str) -> dict[str, Any]:
    """Return the entries that are in a namespace, by unqualified name."""
    entries = ((*split_name(name), value) for name, value in by_name.items())
    return {name: value for name, its_namespace, value in entries if its_namespace == namespace}


def _unqualified(name: Any) -> Any:
    return name and split_name(name).bare


def _renamed(table: P, name: str) -> P:
    if table.spec.name == name:
        return table
    specs = {key: getattr(table, key, None) for key in ("spec", "saved_spec")}
    renamed = {key: spec.model_copy(update={"name": name}) for key, spec in specs.items() if spec}
    return table.model_copy(update=renamed)
