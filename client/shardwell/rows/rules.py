"""The optimizers' update rules, and the kernel loop that applies them to rows.

To add an optimizer, write its spec, and register a rule here with `@rule`. A rule updates one row's
`weights` and `state` in place, given its gradient, the learning rate, and `params`: the spec's
other hyperparameters, in the order in which the rule's registration lists them. An array among
them is passed as its address.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from shardwell.protocol import optimizers
from shardwell.rows import bias_corrections
from shardwell.rows.slab import KEY_WORDS, SLAB, WORDS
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
    rows_ahead,
    sum_of_squares,
)
from shardwell.runtime.threads import run_in_parallel

Step = Callable[[VectorOut, VectorOut, Vector, float, Doubles], None]
Params = tuple[float | NDArray[np.float64], ...]
_SETTING_COUNT = 8  # learning rate, weight decay and clip value, then up to five `params`
_FTRL_RATE_MIN = 1e-30  # FTRL divides by the rate, so a smaller one counts as 0
_NO_RATES = np.empty(0)  # every table uses its optimizer's learning rate
_NO_GRADS, _NO_ADDRESSES = np.empty(0, f32), np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class UpdateRule:
    """A registered rule: how to get `params` from an optimizer's spec, and its compiled loop."""

    params_of: Callable[[Any], Params]
    loop: Callable[..., None]


class UpdateTarget(NamedTuple):
    """One weight group of a slab. `weights_at` and `state` are columns of its rows."""

    descriptor: int
    optimizer: optimizers.Optimizer
    weights_at: int
    state: range


RULES: dict[type, UpdateRule] = {}


class Updater:
    """Applies gradients to several slabs' rows, with one kernel call for each rule among them.

    `widths` has each table's floats per gradient. A table whose target is None is skipped.
    """

    def __init__(self, targets: Sequence[UpdateTarget | None], widths: NDArray[np.int64]) -> None:
        self._settings = np.zeros((len(targets), _SETTING_COUNT))
        self._layouts: dict[UpdateRule, NDArray[np.int64]] = {}
        self._arrays: list[NDArray[np.float64]] = []  # whose addresses are in `_settings`
        self._widths = widths
        self._widest = int(widths.max(initial=0))
        for number, target in enumerate(targets):
            if target is not None:
                descriptor, optimizer, weights_at, state = target
                rule = RULES[type(optimizer)]
                if rule not in self._layouts:
                    self._layouts[rule] = np.zeros((len(targets), 4), np.int64)
                self._layouts[rule][number] = descriptor, weights_at, state.start, len(state)
                settings = *_common_settings(optimizer), *rule.params_of(optimizer)
                self._arrays += (each for each in settings if isinstance(each, np.ndarray))
                self._settings[number, : len(settings)] = [
                    each.ctypes.data if isinstance(each, np.ndarray) else each for each in settings
                ]

    def run(
        self,
        sizes: NDArray[np.int64],
        rows: NDArray[np.int64],
        grads: NDArray[f32],
        rates: NDArray[np.float64] | None = None,
    ) -> None:
        """Update `rows`, which are distinct within a table, with the flat `grads`.

        A large update is split among threads. `rates` overrides each table's learning rate, except
        where it is NaN.
        """
        work_bytes = 64 * rows.size + 3 * grads.nbytes
        run_in_parallel(rows.size, work_bytes, self.run_range, sizes, rows, grads, rates)

    def run_at(
        self,
        sizes: NDArray[np.int64],
        rows: NDArray[np.int64],
        addresses: NDArray[np.int64],
        rates: NDArray[np.float64],
    ) -> None:
        """Do as `run` does, on this thread, with each table's gradients at its own address."""
        self.run_range(0, rows.size, sizes, rows, _NO_GRADS, rates, addresses)

    def run_range(
        self,
        start: int,
        stop: int,
        sizes: NDArray[np.int64],
        rows: NDArray[np.int64],
        grads: NDArray[f32],
        rates: NDArray[np.float64] | None = None,
        addresses: NDArray[np.int64] = _NO_ADDRESSES,
    ) -> None:
        """Do the part of `run` for the keys from `start` to `stop`, on this thread."""
        scratch, rates = np.empty(self._widest, f32), _NO_RATES if rates is None else rates
        for rule, layouts in self._layouts.items():
            rule.loop(
                start,
                stop,
                layouts,
                self._settings,
                rates,
                sizes,
                self._widths,
                rows,
                grads,
                addresses,
                scratch,
            )


def _common_settings(optimizer: optimizers.Optimizer) -> tuple[float, float, float]:
    """Return the learning rate, the weight decay to add to gradients, and the clip value."""
    if isinstance(optimizer, optimizers.GradientOptimizer):
        is_coupled = not isinstance(optimizer, optimizers.AdamW)  # AdamW's rule decays the weights
        weight_decay = optimizer.weight_decay if is_coupled else 0.0
        return optimizer.lr, weight_decay, optimizer.clip_value or math.inf
    return 0.0, 0.0, math.inf


def rule(
    optimizer_class: type, params_of: Callable[[Any], Params] = lambda _: ()
) -> Callable[[Step], Step]:
    """Return a decorator that registers the update rule for a class of optimizer.

    Each rule gets its own compiled copy of the loop, with the rule inlined, so that there is no
    call per row.
    """

    def register(step: Step) -> Step:
        inlined(step)

        def loop(
            start: Int,
            stop: Int,
            layouts: IntRows,
            settings: DoubleRows,
            rates: Doubles,
            sizes: Ints,
            widths: Ints,
            rows: Ints,
            grads: Vector,
            addresses: Ints,
            scratch: VectorOut,
        ) -> None:
            """Apply the rule to the keys from `start` to `stop`.

            A row of `layouts` has a table's descriptor (0 if it has another rule), its first weight
            column, and the first column and width of its state. A row of `settings` has its
            hyperparameters. `scratch` holds one gradient after clipping and weight decay. Unless
            it is empty, `addresses` has each table's first gradient, in place of `grads`.

            Rows are scattered in memory, so each is prefetched well before its update. Indexes are
            cast to unsigned to avoid Numba's check for negative ones.
            """
            first, grads_address = 0, address_of(grads)
            for table in range(sizes.size):
                low, high = max(first, start), min(first + sizes[table], stop)
                descriptor, width = layouts[table, 0], widths[table]
                if addresses.size:
                    grads_address = addresses[table]
                if descriptor and low < high:
                    slab, stride = int64_at(descriptor)[SLAB], 4 * int64_at(descriptor)[WORDS]
                    weights_at = 4 * (KEY_WORDS + layouts[table, 1])
                    state_at, state_words = 4 * (KEY_WORDS + layouts[table, 2]), layouts[table, 3]
                    row_bytes = state_at + 4 * state_words
                    has_rate = rates.size > 0 and not math.isnan(rates[table])
                    lr = rates[table] if has_rate else settings[table, 0]
                    params = settings[table, 3:]
                    decay, clip = f32(settings[table, 1]), f32(settings[table, 2])
                    distance = rows_ahead(width)
                    for i in range(low, min(low + distance, high)):
                        prefetch_bytes(slab + stride * rows[i], row_bytes)
                    for i in range(low, high):
                        if i + distance < high:
                            ahead = rows[np.uint64(i + distance)]
                            prefetch_bytes(slab + stride * ahead, row_bytes)
                        row = slab + stride * rows[np.uint64(i)]
                        weights = floats_at(row + weights_at, width)
                        grad = floats_at(grads_address + 4 * width * (i - first), width)
                        if decay != 0 or clip != math.inf:
                            for j in range(width):
                                scratch[j] = min(max(grad[j], -clip), clip) + decay * weights[j]
                            grad = scratch[:width]
                        step(weights, floats_at(row + state_at, state_words), grad, lr, params)
                first, grads_address = (
                    first + sizes[table],
                    grads_address + 4 * width * sizes[table],
                )

        loop.__qualname__ = f"loop{step.__name__}"  # so that each rule has its own Numba cache file
        RULES[optimizer_class] = UpdateRule(params_of, kernel(loop))
        return step

    return register


@rule(optimizers.Sum)
def _sum(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles) -> None:
    add_scaled(weights, grad, f32(1))


@rule(optimizers.SGD)
def _sgd(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles) -> None:
    add_scaled(weights, grad, -f32(lr))


@rule(optimizers.AdaGrad, lambda spec: (spec.eps, spec.initial_accumulator))
def _adagrad(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """AdaGrad. `state` has each weight's sum of squared gradients, without the initial value."""
    eps, initial = f32(params[0]), f32(params[1])
    for j in range(grad.size):
        state[j] += grad[j] * grad[j]
        weights[j] -= f32(lr) * (grad[j] / (np.sqrt(state[j] + initial) + eps))


@rule(optimizers.RowWiseAdaGrad, lambda spec: (spec.eps, spec.initial_accumulator))
def _rowwise(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """Row-wise AdaGrad. `state` has one sum, of the mean squared gradient."""
    eps, initial = f32(params[0]), f32(params[1])
    state[0] += sum_of_squares(grad) / f32(grad.size)
    rate = f32(lr) / (np.sqrt(state[0] + initial) + eps)
    add_scaled(weights, grad, -rate)


def _adam_params(spec: optimizers.Adam) -> Params:
    return *spec.betas, spec.eps, bias_corrections.table_for(spec.betas)


@rule(optimizers.Adam, _adam_params)
def _adam(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles) -> None:
    """Adam. `state` has the first moments, the second moments, and the step count."""
    beta1, beta2, eps = params[0], params[1], f32(params[2])
    mean, square = state[: grad.size], state[grad.size : -1]
    state[-1] += 1  # the step count; it stops at 2**24, long after bias correction has faded
    of_mean, of_root = bias_corrections.corrections(
        int(params[3]), beta1, beta2, np.float64(state[-1])
    )
    rate, correction = f32(lr / of_mean), f32(of_root)
    for j in range(grad.size):
        mean[j] += f32(1 - beta1) * (grad[j] - mean[j])
        square[j] = f32(beta2) * square[j] + f32(1 - beta2) * grad[j] * grad[j]
        weights[j] -= rate * (mean[j] / (np.sqrt(square[j]) / correction + eps))


@rule(optimizers.AdamW, lambda spec: (*_adam_params(spec), spec.weight_decay))
def _adamw(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles) -> None:
    weight_decay = params[4]
    for j in range(weights.size):
        weights[j] *= f32(1 - lr * weight_decay)
    _adam(weights, state, grad, lr, params)


RULES[optimizers.PaddleDenseAdam] = RULES[optimizers.Adam]  # only its initial state differs


@rule(optimizers.Ftrl, lambda spec: (spec.beta, spec.l1, spec.l2))
def _ftrl(weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles) -> None:
    """FTRL-Proximal. `state` has the linear terms, then the sums of squared gradients."""
    beta, l1, l2 = f32(params[0]), f32(params[1]), f32(params[2])
    linear, squares = state[: grad.size], state[grad.size :]
    for j in range(grad.size if lr >= _FTRL_RATE_MIN else 0):
        old_norm = np.sqrt(squares[j])
        squares[j] += grad[j] * grad[j]
        new_norm = np.sqrt(squares[j])
        linear[j] += grad[j] - (new_norm - old_norm) / f32(lr) * weights[j]
        shrunk = min(max(linear[j], -l1), l1) - linear[j]
        curvature = (beta + new_norm) / f32(lr) + l2
        weights[j] = shrunk / curvature if curvature > 0 else f32(0)
