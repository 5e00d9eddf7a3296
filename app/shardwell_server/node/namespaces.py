"""Namespaces. A shard knows table `emb` of namespace `exp` as `emb@exp`, and so on for the rest.

Names are qualified as a client's request comes in, and made bare again in its reply. The shards
among themselves use the namespace `*`, in which nothing is changed or hidden.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from shardwell.protocol import bundles, replies, requests
from shardwell.protocol.errors import InvalidInputError
from shardwell.protocol.model import EVERY_NAMESPACE, Model, qualified, split_name
from shardwell.protocol.plans import PLANNED_TABLES_MAX, Plan
from shardwell.runtime.cache import Cache

Q = TypeVar("Q", bound=requests.Request[Any])
P = TypeVar("P", replies.TablePart, replies.TableStats)

_NAMED = ("table", "into", "group", "base", "channel", "pattern")
_MAY_READ_OTHERS = (requests.Load, requests.VerifyCheckpoint, requests.ReadAttachment)
_ABOUT_CHECKPOINTS = (requests.Save, requests.DeleteCheckpoint, requests.Attach, requests.Publish)
_plans = Cache[tuple[Plan, str], Plan](PLANNED_TABLES_MAX)


def inward(request: Q, namespace: str) -> Q:
    if namespace == EVERY_NAMESPACE:
        return request
    if isinstance(request, Model):
        changes = _qualified_fields(request, namespace)
        return request.model_copy(update=changes) if changes else request
    if not namespace:
        return request
    assert isinstance(request, bundles.BundleRequest)
    own = replace(request, bundle=_qualified_bundle(request.bundle, namespace))
    if isinstance(own, bundles.PushBundle) and own.then_pull is not None:
        own.then_pull = _qualified_bundle(own.then_pull, namespace)
    if isinstance(own, bundles.StepBundle):
        own.step = inward(own.step, namespace)
    return own


def outward(reply: Any, namespace: str) -> Any:
    if namespace == EVERY_NAMESPACE or not isinstance(reply, replies.Reply):
        return reply
    changes: dict[str, Any] = {}
    match reply:
        case replies.ShardInfo() | replies.Tables():
            own = _own(reply.tables, namespace)
            changes["tables"] = {name: _renamed(each, name) for name, each in own.items()}
        case replies.TableStats():
            return _renamed(reply, _bare(reply.spec.name))
        case replies.Checkpoints():
            listed = _own({each.name: each for each in reply.checkpoints}, namespace)
            changes["checkpoints"] = [outward(each, namespace) for each in listed.values()]
            changes["unreadable"] = _own(reply.unreadable, namespace)
        case replies.Checkpoint():
            changes = {key: _bare(getattr(reply, key)) for key in ("name", "base", "root")}
        case replies.Release():
            changes["name"] = _bare(reply.name)
        case replies.Releases():
            changes["releases"] = [outward(each, namespace) for each in reply.releases]
        case replies.Pruned():
            changes["names"] = list(map(_bare, reply.names))
        case replies.Loaded():
            changes["tables"] = list(map(_bare, reply.tables))
            changes["resized"] = _own(reply.resized, namespace)
    return reply.model_copy(update=changes) if changes else reply


def _qualified_fields(request: Model, namespace: str) -> dict[str, Any]:
    def own(name: str) -> str:
        if "@" in name:
            raise InvalidInputError(f"{name!r} is not a name: @ only says whose checkpoint to read")
        return qualified(name, namespace)

    fields = vars(request)
    changes: dict[str, Any] = {key: own(fields[key]) for key in _NAMED if fields.get(key)}
    match request:
        case requests.CreateTable():
            changes["spec"] = request.spec.model_copy(update={"name": own(request.table)})
        case requests.Save() if request.tables:
            changes["tables"] = list(map(own, request.tables))
        case requests.Load():
            changes["namespace"] = namespace
        case requests.Pulls() | requests.CarriesPushes():
            for key in fields.keys() & {"pulls", "pushes"}:
                changes[key] = [each.changed({"table": own(each.table)}) for each in fields[key]]
    if isinstance(request, _ABOUT_CHECKPOINTS):
        changes["name"] = own(request.name)
    elif isinstance(request, _MAY_READ_OTHERS):
        is_others = "@" in request.name  # and "day-1@" is the default namespace's
        changes["name"] = request.name.removesuffix("@") if is_others else own(request.name)
    return {key: value for key, value in changes.items() if value != fields[key]}


def _qualified_bundle(bundle: bundles.Bundle, namespace: str) -> bundles.Bundle:
    if (plan := _plans.get(key := (bundle.plan, namespace))) is None:
        tables = [each._replace(table=qualified(each.table, namespace)) for each in key[0].tables]
        plan = _plans.keep(key, Plan(tables), 1 + len(tables))
    return replace(bundle, plan=plan)


def _own(by_name: Mapping[str, Any], namespace: str) -> dict[str, Any]:
    parts = {split_name(name): value for name, value in by_name.items()}
    return {name: value for (name, own), value in parts.items() if own == namespace}


def _bare(name: Any) -> Any:
    return name and split_name(name)[0]


def _renamed(table: P, name: str) -> P:
    if table.spec.name == name:
        return table
    specs = {key: getattr(table, key, None) for key in ("spec", "saved_spec")}
    renamed = {key: spec.model_copy(update={"name": name}) for key, spec in specs.items() if spec}
    return table.model_copy(update=renamed)
