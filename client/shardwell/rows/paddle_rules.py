"""The update rules of Paddle's optimizers. See `rules` for what a rule's arguments are.

Some optimizers divide a gradient by its key's impression count (Paddle's `show`). The table has
already done so when a rule runs.
"""

import numpy as np
from numpy import float32 as f32

from shardwell.protocol import optimizers
from shardwell.rows.rules import rule
from shardwell.runtime.jit import Doubles, Vector, VectorOut, inlined
from shardwell.runtime.simd import sum_of_squares


@inlined
def _clamped(weight: f32, params: Doubles) -> f32:
    """Clamp a weight to the optimizer's bounds, which are its first two `params`."""
    return min(max(weight, f32(params[0])), f32(params[1]))


@rule(optimizers.PaddleSGD, lambda spec: spec.bounds)
def _paddle_sgd(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    for j in range(grad.size):
        weights[j] = _clamped(weights[j] - f32(lr) * grad[j], params)


@rule(optimizers.PaddleAdaGrad, lambda spec: (*spec.bounds, spec.initial_g2sum))
def _paddle_adagrad(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    initial_g2sum = params[2]
    rate = f32(lr * np.sqrt(initial_g2sum / (initial_g2sum + state[0])))
    for j in range(grad.size):
        weights[j] = _clamped(weights[j] - rate * grad[j], params)
    state[0] += sum_of_squares(grad) / f32(grad.size)


@rule(optimizers.PaddleAdaGradV2, lambda spec: spec.bounds)
def _paddle_adagrad_v2(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    state[0] += sum_of_squares(grad) / f32(grad.size)
    rate = f32(lr / (np.sqrt(state[0]) + 1e-8))
    for j in range(grad.size):
        weights[j] = _clamped(weights[j] - rate * grad[j], params)


@rule(optimizers.PaddleStdAdaGrad, lambda spec: (*spec.bounds, spec.initial_g2sum))
def _paddle_std_adagrad(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    initial = f32(params[2])
    for j in range(grad.size):
        step = f32(lr) * grad[j] * np.sqrt(initial / (initial + state[j]))
        weights[j] = _clamped(weights[j] - step, params)
        state[j] += grad[j] * grad[j]


@inlined
def _adam_rate(state: VectorOut, lr: float, params: Doubles) -> f32:
    """Return the bias-corrected rate, and advance `state[-2:]`, which is beta1^t and beta2^t."""
    beta1, beta2 = f32(params[2]), f32(params[3])
    rate: f32 = f32(lr) * np.sqrt(f32(1) - state[-1]) / (f32(1) - state[-2])
    state[-2] *= beta1
    state[-1] *= beta2
    return rate


@inlined
def _moments(mean: f32, square: f32, grad: f32, params: Doubles) -> tuple[f32, f32]:
    """Return Adam's first and second moments after one more gradient."""
    beta1, beta2 = f32(params[2]), f32(params[3])
    return beta1 * mean + (f32(1) - beta1) * grad, beta2 * square + (f32(1) - beta2) * grad * grad


@rule(optimizers.PaddleAdam, lambda spec: (*spec.bounds, *spec.betas, spec.eps))
def _paddle_adam(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """Adam. `state` has the first moments, the second moments, and the two powers."""
    rate, eps = _adam_rate(state, lr, params), f32(params[4])
    for j in range(grad.size):
        mean, square = _moments(state[j], state[grad.size + j], grad[j], params)
        state[j], state[grad.size + j] = mean, square
        weights[j] = _clamped(weights[j] - rate * (mean / (np.sqrt(square) + eps)), params)


@rule(optimizers.PaddleSharedAdam, lambda spec: (*spec.bounds, *spec.betas, spec.eps))
def _paddle_shared_adam(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """Adam with one pair of moments for the row, which is the mean over its weights."""
    rate, eps = _adam_rate(state, lr, params), f32(params[4])
    means = squares = 0.0
    for j in range(grad.size):
        mean, square = _moments(state[0], state[1], grad[j], params)
        weights[j] = _clamped(weights[j] - rate * (mean / (np.sqrt(square) + eps)), params)
        means, squares = means + float(mean), squares + float(square)
    state[0], state[1] = means / grad.size, squares / grad.size


@rule(optimizers.PaddleD2SumAdam, lambda spec: (spec.momentum, spec.decay, spec.eps))
def _paddle_d2sum(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """Adam, normalized by an exponentially decayed count of steps."""
    momentum, decay, eps, size = f32(params[0]), f32(params[1]), f32(params[2]), grad.size
    steps, squares, mean = state[:size], state[size : 2 * size], state[2 * size :]
    for j in range(size):
        steps[j] = decay * steps[j] + f32(1)
        squares[j] = decay * squares[j] + grad[j] * grad[j]
        mean[j] = momentum * mean[j] + (f32(1) - momentum) * grad[j]
        scale = np.sqrt((steps[j] + steps[j] * eps) / (squares[j] + steps[j] * eps))
        weights[j] -= f32(lr) * mean[j] * scale


@rule(optimizers.PaddleSummary, lambda spec: (spec.decay,))
def _paddle_summary(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, params: Doubles
) -> None:
    """A decayed running sum of the pushed values."""
    decay = f32(params[0])
    for j in range(grad.size):
        weights[j] = decay * weights[j] + grad[j]
