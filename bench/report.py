"""How every benchmark states a comparison."""

import itertools
import statistics
import time


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratios(ours, theirs):
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]


def show(what, ours, theirs, unit):
    """Medians of alternating rounds, and the ratio round by round."""
    medians = f"{statistics.median(ours):,.2f} to {statistics.median(theirs):,.2f} {unit}"
    print(f"{what}: {medians}, ratio {spread(ratios(ours, theirs))}", flush=True)


def in_turns(systems, batches, rounds, seconds=1.0):
    """Each system's milliseconds a step, by round. A system takes an iterable of batches."""
    taken = {name: [] for name in systems}
    for _ in range(rounds):
        for name, take_steps in systems.items():
            take_steps(itertools.islice(batches, 2))
            used, start = [], time.perf_counter()
            take_steps(_until(start + seconds, batches, used))
            taken[name].append(1000 * (time.perf_counter() - start) / len(used))
    return taken


def _until(end, batches, used):
    while time.perf_counter() < end:
        used.append(None)
        yield next(batches)
