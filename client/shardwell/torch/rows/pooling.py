"""Kernels that pool bags straight from a store's rows, and sum their gradients by key."""

import numpy as np

from shardwell.runtime.jit import Flag, IntRows, Ints, IntsOut, Vector, VectorOut, kernel
from shardwell.runtime.simd import (
    add_floats,
    address_of,
    copy_floats,
    float32_at,
    int64_at,
    zero_floats,
)
from shardwell.tables.routing import NO_KEY, prefetch_key_row

# A job's first four columns are a run's, but that its rows are those of bags.
ITEMS, WIDTH, ADDRESS, STRIDE = range(4)
MODE, BAGS = 4, 5
EDGES = 6  # the address of the bags' first items, and then of the end of the last
WEIGHTS = 7  # the address of a float for each item, or 0
NOTES = 8  # for MAX, the address of the item that won each column of each bag
COLUMNS = 9
SINGLE, SUM, MEAN, MAX = range(4)
MODES = {"sum": SUM, "mean": MEAN, "max": MAX}


@kernel
def pool(rows: Vector, inverse: Ints, offsets: Ints, jobs: IntRows) -> None:
    """Write each bag's pooled row to its job's output."""
    first = 0
    for job in jobs:
        width, mode, edges, weights = job[WIDTH], job[MODE], int64_at(job[EDGES]), job[WEIGHTS]
        for bag in range(job[BAGS]):
            target, count = job[ADDRESS] + bag * job[STRIDE], 0
            out, winners = float32_at(target), int64_at(job[NOTES] + 8 * bag * width)
            zero_floats(target, width)
            for i in range(bag, bag + 1) if mode == SINGLE else range(edges[bag], edges[bag + 1]):
                prefetch_key_row(rows, inverse, offsets, first + i, width)
                number = inverse[first + i]
                if number == NO_KEY:
                    continue
                source, count = address_of(rows) + 4 * offsets[number], count + 1
                if mode == SINGLE:
                    copy_floats(target, source, width)
                elif mode == MAX:
                    for j in range(width):
                        if count == 1 or float32_at(source)[j] > out[j]:
                            out[j], winners[j] = float32_at(source)[j], i
                else:
                    weight = float32_at(weights)[i] if weights else np.float32(1)
                    add_floats(target, target, source, width, weight)
            for j in range(width if mode == MEAN and count else 0):
                out[j] /= np.float32(count)
            for j in range(width if mode == MAX and not count else 0):
                winners[j] = NO_KEY
        first += job[ITEMS]


@kernel
def unpool(jobs: IntRows, inverse: Ints, offsets: Ints, grads: VectorOut) -> None:
    """Add each bag's gradient to the rows of its keys in `grads`, which must start as zeros."""
    first = 0
    for job in jobs:
        width, mode, edges, weights = job[WIDTH], job[MODE], int64_at(job[EDGES]), job[WEIGHTS]
        for bag in range(job[BAGS]):
            source = job[ADDRESS] + bag * job[STRIDE]
            if mode == MAX:
                winners = int64_at(job[NOTES] + 8 * bag * width)
                for j in range(width if winners[0] != NO_KEY else 0):
                    grads[offsets[inverse[first + winners[j]]] + j] += float32_at(source)[j]
                continue
            start, stop = (bag, bag + 1) if mode == SINGLE else (edges[bag], edges[bag + 1])
            count = 0
            for i in range(start, stop if mode == MEAN else start):
                count += inverse[first + i] != NO_KEY
            share = np.float32(1) / np.float32(max(1, count))
            for i in range(start, stop):
                prefetch_key_row(grads, inverse, offsets, first + i, width)
                number = inverse[first + i]
                if number != NO_KEY:
                    target = address_of(grads) + 4 * offsets[number]
                    weight = float32_at(weights)[i] if weights else share
                    add_floats(target, target, source, width, weight)
        first += job[ITEMS]


@kernel
def lay_out(
    sizes: Ints, capacities: Ints, widths: Ints, zero_all: Flag, offsets: IntsOut, grads: VectorOut
) -> None:
    """Give each table `capacities` rows of `grads`, and each key a row of its table in turn.

    The rows that no key has are zeroed, and with `zero_all` the others too.
    """
    number = start = 0
    for table in range(sizes.size):
        width, first = widths[table], 0 if zero_all else sizes[table]
        for row in range(sizes[table]):
            offsets[number + row] = start + row * width
        zero_floats(
            address_of(grads) + 4 * (start + first * width), (capacities[table] - first) * width
        )
        number, start = number + sizes[table], start + capacities[table] * width


@kernel
def weigh(job: Ints, rows: Vector, inverse: Ints, offsets: Ints, out: VectorOut) -> None:
    """Compute the gradient of one job's weights. `inverse` is its own, and `out` must be zeros."""
    edges = int64_at(job[EDGES])
    for bag in range(job[BAGS]):
        grad = float32_at(job[ADDRESS] + bag * job[STRIDE])
        for i in range(edges[bag], edges[bag + 1]):
            for j in range(job[WIDTH] if inverse[i] != NO_KEY else 0):
                out[i] += grad[j] * rows[offsets[inverse[i]] + j]
