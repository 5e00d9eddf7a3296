"""Update rules, and the one loop that runs them.

To add an optimizer, write its spec and a rule here. A rule changes one row's `weights` and
`state`, given its gradient, the learning rate and the spec's other numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from shardwell.protocol import optimizers
from shardwell.runtime.jit import (
    Doubles,
    Ints,
    Matrix,
    MatrixOut,
    Vector,
    VectorOut,
    inlined,
    kernel,
)
from shardwell.runtime.simd import add_scaled, prefetch_row, sum_of_squares
from shardwell_server.tables.rows.index import KEY_WORDS
from shardwell_server.tables.rows.row_store import PREFETCH_ROWS

Step = Callable[[VectorOut, VectorOut, Vector, float, Doubles], None]


@dataclass(frozen=True)
class Rule:
    numbers: Callable[[Any], tuple[float, ...]]
    loop: Callable[..., None]

    def bound(
        self, optimizer: optimizers.Optimizer, slab: NDArray[f32], weights_at: int, state: range
    ) -> Callable[[NDArray[np.int64], NDArray[f32]], None]:
        """A function of distinct rows and their gradients. `weights_at` and `state` are columns."""
        common = (0.0, 0.0, math.inf)
        if isinstance(optimizer, optimizers.GradientOptimizer):
            common = (optimizer.lr, optimizer.weight_decay, optimizer.clip_value or math.inf)
        settings = np.array([*common, *self.numbers(optimizer)])
        columns = np.array([KEY_WORDS + each for each in (weights_at, state.start, state.stop)])
        return lambda found, grads: self.loop(
            slab, found, grads, columns, settings, np.empty(grads.shape[1], f32)
        )


RULES: dict[type, Rule] = {}


def rule(
    spec: type, numbers: Callable[[Any], tuple[float, ...]] = lambda _: ()
) -> Callable[[Step], Step]:
    def register(step: Step) -> Step:
        inlined(step)

        def loop(
            slab: MatrixOut,
            found: Ints,
            grads: Matrix,
            columns: Ints,
            settings: Doubles,
            scratch: VectorOut,
        ) -> None:
            lr, decay, clip, own = settings[0], f32(settings[1]), f32(settings[2]), settings[3:]
            first, state_start, state_stop = columns[0], columns[1], columns[2]
            for i in range(found.size):
                if i + PREFETCH_ROWS < found.size:
                    prefetch_row(slab, found[i + PREFETCH_ROWS])
                row, grad = slab[found[i]], grads[i]
                weights = row[first : first + grad.size]
                if decay != 0 or clip != math.inf:
                    for j in range(grad.size):
                        scratch[j] = min(max(grad[j], -clip), clip) + decay * weights[j]
                    grad = scratch
                step(weights, row[state_start:state_stop], grad, lr, own)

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


RULES[optimizers.PaddleDenseAdam] = RULES[optimizers.Adam]  # only its first state differs


@rule(optimizers.Ftrl, lambda o: (o.beta, o.l1, o.l2))
def _ftrl(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles) -> None:
    beta, l1, l2 = f32(own[0]), f32(own[1]), f32(own[2])
    linear, squares = state[: grad.size], state[grad.size :]
    for j in range(grad.size):
        before = np.sqrt(squares[j])
        squares[j] += grad[j] * grad[j]
        after = np.sqrt(squares[j])
        linear[j] += grad[j] - (after - before) / f32(lr) * weights[j]
        shrunk = min(max(linear[j], -l1), l1) - linear[j]
        curvature = (beta + after) / f32(lr) + l2
        weights[j] = shrunk / curvature if curvature > 0 else f32(0)
