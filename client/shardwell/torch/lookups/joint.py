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
    """The forward passes and prefetchers that are running on this thread."""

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
            while passes and (forward_pass := passes.pop()).owner is not self:  # left by Ctrl-C
                forward_pass.release()
            forward_pass.release()
            forward_pass.review()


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
                inner.skip(call.member)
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
                forward_pass.skip(call.member)


def requests_for(calls: Sequence[Call]) -> list[tuple[RequestQueue, TableIds]]:
    """Return the ids of some calls, as one request for each client or communicator."""
    by_queue: dict[RequestQueue, list[Call]] = {}
    for call in calls:
        by_queue.setdefault(call.member.settings.weight.queue, []).append(call)
    requests = []
    with Unguarded():
        for queue, queue_calls in by_queue.items():
            settings = tuple([call.member.settings for call in queue_calls])
            plan = LookupPlan.of(settings, any([call.is_recorded for call in queue_calls]))  # noqa: C419
            ids = host_ids([queue_calls[number].arguments[0] for number in plan.order])
            requests.append((queue, plan.table_ids(*ids)))
    return requests


def pull_now(
    calls: Sequence[Call], lifetime_s: float | None = None
) -> list[tuple[RequestQueue, Preloaded]]:
    """Preload the rows of some calls."""
    preloads = []
    for queue, (plan, sizes, ids, _) in requests_for(calls):
        preloaded = Preloaded(plan, sizes, ids, queue.rows_for(plan, sizes, ids), lifetime_s)
        queue.add_preloaded(preloaded)
        preloads.append((queue, preloaded))
    return preloads


class _Prepared(NamedTuple):
    """The output for a guessed call, and everything that it depends on."""

    output: torch.Tensor
    settings: Settings
    arguments: tuple[torch.Tensor, ...]
    versions: list[int]
    state: tuple[int, int, int, bool]


class _ForwardPass:
    """One forward pass of a module, with the outputs that were computed from its guessed calls.

    Only the first call of each table shares the joint node, though all share the request.

    Gradients are then added in the order that they would have with no joining, to the same bits.
    """

    def __init__(self, owner: JointLookups, inputs: Any) -> None:
        self.owner = owner
        self._arguments = inputs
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
            self._inputs = tensors_in(self._arguments)
            self._prepare(self.owner.guesser.guess(self._inputs), call.is_recorded)
        self._calls.append(call)
        prepared = self.skip(call.member)
        if prepared is None or not is_plain:
            return None
        if _is_right(prepared, call):
            return prepared.output
        self._was_wrong = True
        return None

    def skip(self, member: Member) -> _Prepared | None:
        self._called.add(name := member.settings.weight.name)
        return self._prepared.pop(name, None)

    def release(self) -> None:
        for queue, preloaded in self._preloaded:
            queue.remove_preloaded(preloaded)

    def review(self) -> None:
        if self._inputs is not None and len(self._calls) > 1:
            has_missed = (
                self._was_wrong or self._guessed != len(self._calls) or bool(self._prepared)
            )
            has_missed |= any(queue.misses != misses for queue, misses in self._misses.items())
            self.owner.guesser.review(self._inputs, self._calls, has_missed)

    def _prepare(self, calls: list[Call], is_recorded: bool) -> None:
        self._guessed = len(calls)
        if len(calls) < 2:
            return
        queue, seen_tables = calls[0].member.settings.weight.queue, set(self._called)
        joint_calls, features = [], []
        for call in calls:
            settings = call.member.settings
            is_first, weight = settings.weight.name not in seen_tables, settings.weight
            seen_tables.add(weight.name)
            is_simple = weight.matrix is None and settings.max_norm is None
            if is_first and is_simple and weight.queue is queue:
                arguments = call.arguments
                if arguments[0].is_inference():  # which has no version to tell of a write
                    arguments = tuple(map(torch.clone, arguments))
                try:
                    features.append(call.member.feature(arguments, None))
                except InvalidInputError:  # the guess lacks offsets, or has wrong ones
                    continue
                joint_calls.append((settings, arguments))
        if len(joint_calls) < len(calls):
            self._preloaded = pull_now([call._replace(is_recorded=is_recorded) for call in calls])
        if joint_calls:
            outputs = embed(tuple([pair[0] for pair in joint_calls]), features, joined=False)
            with Unguarded():
                for (settings, arguments), output in zip(joint_calls, outputs, strict=True):
                    facts = arguments, _versions(arguments), _state(settings, is_recorded)
                    self._prepared[settings.weight.name] = _Prepared(output, settings, *facts)
        self._misses = {queue: queue.misses}


def _is_right(prepared: _Prepared, call: Call) -> bool:
    settings, guesses = call.member.settings, prepared.arguments
    if settings is not prepared.settings or len(guesses) != len(call.arguments):
        return False
    with Unguarded():
        if prepared.state != _state(settings, call.is_recorded):
            return False
    if prepared.versions != _versions(guesses):
        return False
    for guess, argument in zip(guesses, call.arguments, strict=True):
        if type(argument) is not torch.Tensor or argument.shape != guess.shape:
            return False
        is_same_memory = (
            argument.data_ptr() == guess.data_ptr()
            and argument.stride() == guess.stride()
            and argument.dtype is guess.dtype
        )
        if not is_same_memory and (
            argument.is_floating_point() or not torch.equal(argument.to(guess.device), guess)
        ):
            return False
    return True


def _state(settings: Settings, is_recorded: bool) -> tuple[int, int, int, bool]:
    weight = settings.weight
    trains = weight.parameter.requires_grad
    return weight.queue.version, weight.epoch, trains, is_recorded


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
