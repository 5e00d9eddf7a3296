"""Joins the lookups of a model's forward pass into one request and one autograd node."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardwell.protocol.errors import InvalidInputError
from shardwell.torch.lookups.embedding import embed
from shardwell.torch.lookups.features import Settings
from shardwell.torch.lookups.guessing import Call, Guesser, Member, tensors_in
from shardwell.torch.lookups.plan import LookupPlan, TableIds, host_ids
from shardwell.torch.rows.preloading import Preloaded
from shardwell.torch.rows.request_queue import RequestQueue
from shardwell.torch.weights.weight import Unguarded


class _Active(threading.local):
    def __init__(self) -> None:
        self.passes: list[_ForwardPass] = []  # of the modules that are running, outermost first
        self.listeners: list[list[Call]] = []  # in which prefetchers collect every call


active = _Active()


class JointLookups:
    """The forward hooks of one module that contains several tables."""

    def __init__(self) -> None:
        self.guesser = Guesser()

    @classmethod
    def install(cls, module: torch.nn.Module) -> None:
        if not any(map(cls.owns, module._forward_hooks.values())):  # noqa: SLF001
            joint = cls()
            module.register_forward_pre_hook(joint.before_forward, with_kwargs=True)
            module.register_forward_hook(joint.after_forward, always_call=True)

    @classmethod
    def remove(cls, module: torch.nn.Module) -> None:
        state = vars(module)
        for hooks, marks in _HOOKS.items():
            for key in [key for key, hook in state[hooks].items() if cls.owns(hook)]:
                del state[hooks][key], state[marks][key]

    @classmethod
    def owns(cls, hook: object) -> bool:
        return isinstance(getattr(hook, "__self__", None), cls)

    def before_forward(self, _: object, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            active.passes.append(_ForwardPass(self, (args, kwargs)))

    def after_forward(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and (passes := active.passes):
            while passes and (last := passes.pop()).owner is not self:  # left by Ctrl-C
                last.withdraw()
            last.withdraw()
            last.review()


_HOOKS = {
    "_forward_pre_hooks": "_forward_pre_hooks_with_kwargs",
    "_forward_hooks": "_forward_hooks_always_called",
}


def take_output(call: Call, is_plain: bool) -> torch.Tensor | None:
    """Note a call, and return its output if a joint lookup has it. Only a plain call may have."""
    for calls in active.listeners:
        calls.append(call)
    for number, forward_pass in enumerate(passes := active.passes):
        if (output := forward_pass.take(call, is_plain)) is not None:
            for inner in passes[number + 1 :]:
                inner.pass_over(call.member)
            return output
    return None


def note_calls(members: Iterable[Member], arguments: Iterable[Any]) -> None:
    """Note calls that have been joined already, as a collection's are."""
    if active.listeners or active.passes:
        is_recorded = torch.is_grad_enabled()
        calls = [Call(m, (ids,), is_recorded) for m, ids in zip(members, arguments, strict=True)]
        for listener in active.listeners:
            listener += calls
        for forward_pass in active.passes:
            for call in calls:
                forward_pass.pass_over(call.member)


def requests_for(calls: Sequence[Call]) -> list[tuple[RequestQueue, TableIds]]:
    """Return the ids of some calls, as one request for each client or communicator."""
    by_queue: dict[RequestQueue, list[Call]] = {}
    for call in calls:
        by_queue.setdefault(call.member.settings.weight.queue, []).append(call)
    requests = []
    with Unguarded():
        for queue, own in by_queue.items():
            settings = tuple([call.member.settings for call in own])
            plan = LookupPlan.of(settings, any([call.is_recorded for call in own]))  # noqa: C419
            ids = host_ids([own[number].arguments[0] for number in plan.order])
            requests.append((queue, plan.table_ids(*ids)))
    return requests


def pull_now(
    calls: Sequence[Call], lifetime_s: float | None = None
) -> list[tuple[RequestQueue, Preloaded]]:
    """Preload the rows of some calls."""
    pulled = []
    for queue, (plan, sizes, ids, _) in requests_for(calls):
        preloaded = Preloaded(plan, sizes, ids, queue.rows_for(plan, sizes, ids), lifetime_s)
        queue.add_preloaded(preloaded)
        pulled.append((queue, preloaded))
    return pulled


class _Prepared(NamedTuple):
    """The output for a guessed call, and everything that it depends on."""

    output: torch.Tensor
    settings: Settings
    arguments: tuple[torch.Tensor, ...]
    versions: list[int]
    state: tuple[int, int, int, bool]


class _ForwardPass:
    """Only the first call of each table shares the joint node, though all share the request.

    Gradients are then added in the order that they would have with no joining, to the same bits.
    """

    def __init__(self, owner: JointLookups, inputs: Any) -> None:
        self.owner = owner
        self._given = inputs
        self._inputs: list[torch.Tensor] | None = None  # found at the first call of a table
        self._calls: list[Call] = []
        self._called: set[str] = set()
        self._prepared: dict[str, _Prepared] = {}
        self._preloaded: list[tuple[RequestQueue, Preloaded]] = []
        self._misses: dict[RequestQueue, int] = {}
        self._guessed = 0
        self._was_wrong = False

    def take(self, call: Call, is_plain: bool) -> torch.Tensor | None:
        if self._inputs is None:
            self._inputs = tensors_in(self._given)
            self._prepare(self.owner.guesser.guess(self._inputs), call.is_recorded)
        self._calls.append(call)
        prepared = self.pass_over(call.member)
        if prepared is None or not is_plain:
            return None
        if _is_right(prepared, call):
            return prepared.output
        self._was_wrong = True
        return None

    def pass_over(self, member: Member) -> _Prepared | None:
        self._called.add(name := member.settings.weight.name)
        return self._prepared.pop(name, None)

    def withdraw(self) -> None:
        for queue, preloaded in self._preloaded:
            queue.remove_preloaded(preloaded)

    def review(self) -> None:
        if self._inputs is not None and len(self._calls) > 1:
            missed = self._was_wrong or self._guessed != len(self._calls) or bool(self._prepared)
            missed |= any(queue.misses != before for queue, before in self._misses.items())
            self.owner.guesser.review(self._inputs, self._calls, missed)

    def _prepare(self, calls: list[Call], is_recorded: bool) -> None:
        self._guessed = len(calls)
        if len(calls) < 2:
            return
        queue, seen = calls[0].member.settings.weight.queue, set(self._called)
        joined, features = [], []
        for call in calls:
            settings = call.member.settings
            is_first, weight = settings.weight.name not in seen, settings.weight
            seen.add(weight.name)
            is_simple = weight.matrix is None and settings.max_norm is None
            if is_first and is_simple and weight.queue is queue:
                arguments = call.arguments
                if arguments[0].is_inference():  # which has no version to tell of a write
                    arguments = tuple(map(torch.clone, arguments))
                try:
                    features.append(call.member.feature(arguments, None))
                except InvalidInputError:  # the guess lacks offsets, or has wrong ones
                    continue
                joined.append((settings, arguments))
        if len(joined) < len(calls):
            self._preloaded = pull_now([call._replace(is_recorded=is_recorded) for call in calls])
        if joined:
            outputs = embed(tuple([pair[0] for pair in joined]), features, joined=False)
            with Unguarded():
                for (settings, arguments), output in zip(joined, outputs, strict=True):
                    facts = arguments, _versions(arguments), _state(settings, is_recorded)
                    self._prepared[settings.weight.name] = _Prepared(output, settings, *facts)
        self._misses = {queue: queue.misses}


def _is_right(prepared: _Prepared, call: Call) -> bool:
    settings, guessed = call.member.settings, prepared.arguments
    if settings is not prepared.settings or len(guessed) != len(call.arguments):
        return False
    with Unguarded():
        if prepared.state != _state(settings, call.is_recorded):
            return False
    if prepared.versions != _versions(guessed):
        return False
    for expected, given in zip(guessed, call.arguments, strict=True):
        if type(given) is not torch.Tensor or given.shape != expected.shape:
            return False
        is_same_memory = (
            given.data_ptr() == expected.data_ptr()
            and given.stride() == expected.stride()
            and given.dtype is expected.dtype
        )
        if not is_same_memory and (
            given.is_floating_point() or not torch.equal(given.to(expected.device), expected)
        ):
            return False
    return True


def _state(settings: Settings, is_recorded: bool) -> tuple[int, int, int, bool]:
    weight = settings.weight
    trains = weight.parameter.requires_grad
    return weight.queue.version, weight.epoch, trains, is_recorded


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
