"""Update rules, and the one loop that runs them.

To add an optimizer, write its spec and a rule here. A rule changes one row's `weights` and
`state`, given its gradient, the learning rate and the spec's other numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from shardwell.protocol import optimizers
from shardwell.runtime.jit import (
    DoubleRows,
    Doubles,
    Int,
    IntRows,
    Ints,
    Vector,
    VectorOut,
    inlined,
    kernel,
)
from shardwell.runtime.simd import (
    add_scaled,
    address_of,
    floats_at,
    int64_at,
    prefetch_bytes,
    sum_of_squares,
)
from shardwell.runtime.threads import in_parts
from shardwell_server.tables.rows.card import KEY_WORDS, SLAB, WORDS
from shardwell_server.tables.rows.row_store import PREFETCH_ROWS

Step = Callable[[VectorOut, VectorOut, Vector, float, Doubles], None]
_SETTINGS = 8  # the rate, the decay and the clip, then at most five of the rule's own
_FTRL_RATE_MIN = 1e-30  # it is divided by, so a smaller one counts as 0
_OWN_RATES = np.empty(0)


@dataclass(frozen=True, eq=False)
class Rule:
    numbers: Callable[[Any], tuple[float, ...]]
    loop: Callable[..., None]


class Target(NamedTuple):
    """What to update in a store's rows. `weights_at` and `state` are columns."""

    card: int
    optimizer: optimizers.Optimizer
    weights_at: int
    state: range


RULES: dict[type, Rule] = {}


class Updater:
    """Applies gradients to several stores' rows, in one kernel call for each rule among them.

    `widths` are those of the gradients. A table with no target is passed over.
    """

    def __init__(self, targets: Sequence[Target | None], widths: NDArray[np.int64]) -> None:
        self._settings = np.zeros((len(targets), _SETTINGS))
        self._jobs: dict[Rule, NDArray[np.int64]] = {}
        self._widths = widths
        self._widest = int(widths.max(initial=0))
        for number, target in enumerate(targets):
            if target is not None:
                card, optimizer, weights_at, state = target
                rule = RULES[type(optimizer)]
                if rule not in self._jobs:
                    self._jobs[rule] = np.zeros((len(targets), 4), np.int64)
                self._jobs[rule][number] = card, weights_at, state.start, len(state)
                settings = *_common(optimizer), *rule.numbers(optimizer)
                self._settings[number, : len(settings)] = settings

    def run(
        self,
        sizes: NDArray[np.int64],
        found: NDArray[np.int64],
        grads: NDArray[f32],
        rates: NDArray[np.float64] | None = None,
    ) -> None:
        """`found` are distinct within a table, and `grads` flat."""
        work_bytes = 64 * found.size + 3 * grads.nbytes
        in_parts(found.size, work_bytes, self.run_some, sizes, found, grads, rates)

    def run_some(
        self,
        start: int,
        stop: int,
        sizes: NDArray[np.int64],
        found: NDArray[np.int64],
        grads: NDArray[f32],
        rates: NDArray[np.float64] | None = None,
    ) -> None:
        scratch, rates = np.empty(self._widest, f32), _OWN_RATES if rates is None else rates
        for rule, jobs in self._jobs.items():
            rule.loop(
                start, stop, jobs, self._settings, rates, sizes, self._widths, found, grads, scratch
            )


def _common(optimizer: optimizers.Optimizer) -> tuple[float, float, float]:
    if isinstance(optimizer, optimizers.GradientOptimizer):
        is_added = not isinstance(optimizer, optimizers.AdamW)  # which decays by itself
        return optimizer.lr, optimizer.weight_decay * is_added, optimizer.clip_value or math.inf
    return 0.0, 0.0, math.inf


def rule(
    spec: type, numbers: Callable[[Any], tuple[float, ...]] = lambda _: ()
) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        inlined(step)

        def loop(
            start: Int,
            stop: Int,
            jobs: IntRows,
            settings: DoubleRows,
            rates: Doubles,
            sizes: Ints,
            widths: Ints,
            found: Ints,
            grads: Vector,
            scratch: VectorOut,
        ) -> None:
            first, source = 0, address_of(grads)
            for table in range(sizes.size):
                low, high = max(first, start), min(first + sizes[table], stop)
                card, width = jobs[table, 0], widths[table]
                if card and low < high:
                    slab, row_bytes = int64_at(card)[SLAB], 4 * int64_at(card)[WORDS]
                    weights_at = 4 * (KEY_WORDS + jobs[table, 1])
                    state_at, state_words = 4 * (KEY_WORDS + jobs[table, 2]), jobs[table, 3]
                    is_given = rates.size > 0 and not math.isnan(rates[table])
                    lr, own = rates[table] if is_given else settings[table, 0], settings[table, 3:]
                    decay, clip = f32(settings[table, 1]), f32(settings[table, 2])
                    for i in range(low, min(low + PREFETCH_ROWS, high)):
                        prefetch_bytes(slab + row_bytes * found[i], row_bytes)
                    for i in range(low, high):
                        if i + PREFETCH_ROWS < high:
                            ahead = found[np.uint64(i + PREFETCH_ROWS)]
                            prefetch_bytes(slab + row_bytes * ahead, row_bytes)
                        row = slab + row_bytes * found[np.uint64(i)]
                        weights = floats_at(row + weights_at, width)
                        grad = floats_at(source + 4 * width * (i - first), width)
                        if decay != 0 or clip != math.inf:
                            for j in range(width):
                                scratch[j] = min(max(grad[j], -clip), clip) + decay * weights[j]
                            grad = scratch[:width]
                        step(weights, floats_at(row + state_at, state_words), grad, lr, own)
                first, source = first + sizes[table], source + 4 * width * sizes[table]

        loop.__qualname__ = f"loop{step.__name__}"  # a cache file of its own
        RULES[spec] = Rule(numbers, kernel(loop))
        return step

    return register


@rule(optimizers.Sum)
def _sum(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    add_scaled(weights, grad, f32(1))


@rule(optimizers.SGD)
def _sgd(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    add_scaled(weights, grad, -f32(lr))


@rule(optimizers.AdaGrad, lambda o: (o.eps, o.initial_accumulator))
def _adagrad(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    eps, initial = f32(own[0]), f32(own[1])
    for j in range(grad.size):
        state[j] += grad[j] * grad[j]
        weights[j] -= f32(lr) * (grad[j] / (np.sqrt(state[j] + initial) + eps))


@rule(optimizers.RowWiseAdaGrad, lambda o: (o.eps, o.initial_accumulator))
def _rowwise(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    eps, initial = f32(own[0]), f32(own[1])
    state[0] += sum_of_squares(grad) / f32(grad.size)
    rate = f32(lr) / (np.sqrt(state[0] + initial) + eps)
    add_scaled(weights, grad, -rate)


@rule(optimizers.Adam, lambda o: (*o.betas, o.eps))
def _adam(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    beta1, beta2, eps = own[0], own[1], f32(own[2])
    mean, square = state[: grad.size], state[grad.size : -1]
    state[-1] += 1  # stops at 2**24, long after the corrections have faded
    rate = f32(lr / (1 - beta1 ** np.float64(state[-1])))
    correction = f32(math.sqrt(1 - beta2 ** np.float64(state[-1])))
    for j in range(grad.size):
        mean[j] += f32(1 - beta1) * (grad[j] - mean[j])
        square[j] = f32(beta2) * square[j] + f32(1 - beta2) * grad[j] * grad[j]
        weights[j] -= rate * (mean[j] / (np.sqrt(square[j]) / correction + eps))


@rule(optimizers.AdamW, lambda o: (*o.betas, o.eps, o.weight_decay))
def _adamw(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    for j in range(weights.size):
        weights[j] *= f32(1 - lr * own[3])
    _adam(weights, state, grad, lr, own)


RULES[optimizers.PaddleDenseAdam] = RULES[optimizers.Adam]  # only its first state differs


@rule(optimizers.Ftrl, lambda o: (o.beta, o.l1, o.l2))
def _ftrl(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    beta, l1, l2 = f32(own[0]), f32(own[1]), f32(own[2])
    linear, squares = state[: grad.size], state[grad.size :]
    for j in range(grad.size if lr >= _FTRL_RATE_MIN else 0):
        before = np.sqrt(squares[j])
        squares[j] += grad[j] * grad[j]
        after = np.sqrt(squares[j])
        linear[j] += grad[j] - (after - before) / f32(lr) * weights[j]
        shrunk = min(max(linear[j], -l1), l1) - linear[j]
        curvature = (beta + after) / f32(lr) + l2
        weights[j] = shrunk / curvature if curvature > 0 else f32(0)
