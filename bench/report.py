"""How every benchmark states a comparison."""

import statistics


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def ratios(ours, theirs):
    return [mine / other for mine, other in zip(ours, theirs, strict=True)]


def show(what, ours, theirs, unit):
    """Medians of alternating rounds, and the ratio round by round."""
    medians = f"{statistics.median(ours):,.2f} to {statistics.median(theirs):,.2f} {unit}"
    print(f"{what}: {medians}, ratio {spread(ratios(ours, theirs))}", flush=True)
