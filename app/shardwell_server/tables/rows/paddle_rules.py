"""Paddle's update rules. The table has already divided a gradient by its shows, where it should."""

import numpy as np
from numpy import float32 as f32

from shardwell.protocol import optimizers
from shardwell.runtime.jit import Doubles, Vector, VectorOut, inlined
from shardwell.runtime.simd import sum_of_squares
from shardwell_server.tables.rows.rules import rule


@inlined
def _bounded(weight: f32, own: Doubles) -> f32:
    return min(max(weight, f32(own[0])), f32(own[1]))


@rule(optimizers.PaddleSGD, lambda o: o.bounds)
def _paddle_sgd(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    for j in range(grad.size):
        weights[j] = _bounded(weights[j] - f32(lr) * grad[j], own)


@rule(optimizers.PaddleAdaGrad, lambda o: (*o.bounds, o.initial_g2sum))
def _paddle_adagrad(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    rate = f32(lr * np.sqrt(own[2] / (own[2] + state[0])))
    for j in range(grad.size):
        weights[j] = _bounded(weights[j] - rate * grad[j], own)
    state[0] += sum_of_squares(grad) / f32(grad.size)


@rule(optimizers.PaddleAdaGradV2, lambda o: o.bounds)
def _paddle_adagrad_v2(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    state[0] += sum_of_squares(grad) / f32(grad.size)
    rate = f32(lr / (np.sqrt(state[0]) + 1e-8))
    for j in range(grad.size):
        weights[j] = _bounded(weights[j] - rate * grad[j], own)


@rule(optimizers.PaddleStdAdaGrad, lambda o: (*o.bounds, o.initial_g2sum))
def _paddle_std_adagrad(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    initial = f32(own[2])
    for j in range(grad.size):
        step = f32(lr) * grad[j] * np.sqrt(initial / (initial + state[j]))
        weights[j] = _bounded(weights[j] - step, own)
        state[j] += grad[j] * grad[j]


@inlined
def _adam_rate(state: VectorOut, lr: float, own: Doubles) -> f32:
    """Also moves the powers on."""
    rate: f32 = f32(lr) * np.sqrt(f32(1) - state[-1]) / (f32(1) - state[-2])
    state[-2] *= f32(own[2])
    state[-1] *= f32(own[3])
    return rate


@inlined
def _moments(mean: f32, square: f32, grad: f32, own: Doubles) -> tuple[f32, f32]:
    beta1, beta2 = f32(own[2]), f32(own[3])
    return beta1 * mean + (f32(1) - beta1) * grad, beta2 * square + (f32(1) - beta2) * grad * grad


@rule(optimizers.PaddleAdam, lambda o: (*o.bounds, *o.betas, o.eps))
def _paddle_adam(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    rate, eps = _adam_rate(state, lr, own), f32(own[4])
    for j in range(grad.size):
        mean, square = _moments(state[j], state[grad.size + j], grad[j], own)
        state[j], state[grad.size + j] = mean, square
        weights[j] = _bounded(weights[j] - rate * (mean / (np.sqrt(square) + eps)), own)


@rule(optimizers.PaddleSharedAdam, lambda o: (*o.bounds, *o.betas, o.eps))
def _paddle_shared_adam(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    rate, eps = _adam_rate(state, lr, own), f32(own[4])
    means = squares = 0.0
    for j in range(grad.size):
        mean, square = _moments(state[0], state[1], grad[j], own)
        weights[j] = _bounded(weights[j] - rate * (mean / (np.sqrt(square) + eps)), own)
        means, squares = means + float(mean), squares + float(square)
    state[0], state[1] = means / grad.size, squares / grad.size


@rule(optimizers.PaddleD2SumAdam, lambda o: (o.momentum, o.decay, o.eps))
def _paddle_d2sum(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    momentum, decay, eps, size = f32(own[0]), f32(own[1]), f32(own[2]), grad.size
    steps, squares, mean = state[:size], state[size : 2 * size], state[2 * size :]
    for j in range(size):
        steps[j] = decay * steps[j] + f32(1)
        squares[j] = decay * squares[j] + grad[j] * grad[j]
        mean[j] = momentum * mean[j] + (f32(1) - momentum) * grad[j]
        scale = np.sqrt((steps[j] + steps[j] * eps) / (squares[j] + steps[j] * eps))
        weights[j] -= f32(lr) * mean[j] * scale


@rule(optimizers.PaddleSummary, lambda o: (o.decay,))
def _paddle_summary(
    weights: VectorOut, state: VectorOut, grad: Vector, lr: float, own: Doubles
) -> None:
    for j in range(grad.size):
        weights[j] = f32(own[0]) * weights[j] + grad[j]
