"""R's and patsy's functions that make a factor."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from conformal_stats.arrays import Floats
from conformal_stats.data.levels import Levels, as_levels
from conformal_stats.errors import warn
from conformal_stats.formula.functions.operators import number
from conformal_stats.formula.limits import MOST_COLUMNS

# Gives what its argument computed for the fitted rows, whichever rows are at hand.
Remember = Callable[[Callable[[], Any]], Any]


def factor(
    x: Any,
    levels: Any = None,
    labels: Any = None,
    ordered: bool = False,
    *,
    remember: Remember = lambda compute: compute(),
) -> Levels:
    """Read values as a factor, with its `levels` in a given order and under new `labels`."""
    found = as_levels(x)
    if levels is None and labels is not None:
        # Labels go with the levels of the fitted rows, whichever of them new rows hold.
        levels = remember(lambda: found.used().labels)
    if levels is not None:
        found = found.matched(as_levels(pd.Categorical([], list(levels))).labels)
    if labels is not None:
        found = replace(found, labels=_checked_labels(labels, len(found.labels)))
    return replace(found, declared=True, ordered=bool(ordered) or found.ordered)


def _checked_labels(labels: Any, count: int) -> list[Any]:
    if not len(set(labels)) == len(labels) == count:
        raise ValueError(f"it needs {count} distinct labels, one for each level")
    return list(np.asarray(labels).tolist())


def with_contrast(data: Any, contrast: Any = None, levels: Any = None) -> Levels:
    """patsy's C()."""
    found = factor(data, levels)
    return found if contrast is None else replace(found, contrast=contrast)


def relevel(x: Any, ref: str) -> Levels:
    """Put one level first. New rows need not hold it, so only the contrast insists on it."""
    if not isinstance(ref, str):
        raise TypeError(f"give the level in quotes, as ref='{ref}'")
    found = as_levels(x)
    labels = sorted(found.labels, key=lambda label: str(label) != ref)
    baseline = labels[0] if str(labels[0]) == ref else ref
    return with_contrast(found.matched(labels), patsy.Treatment(baseline))


def interaction(*factors: Any, sep: str = ".", drop: bool = True) -> Levels:
    """Cross factors into one. Combinations that no row has are left out, whatever `drop` says."""
    if not factors:
        raise TypeError("interaction() needs the factors to cross")
    parts = [as_levels(each) for each in factors]
    present = np.all([part.codes >= 0 for part in parts], axis=0)
    cells = np.zeros(np.count_nonzero(present), np.intp)
    # The first factor changes fastest. Numbering the cells anew each time keeps the codes small.
    for part in reversed(parts):
        crossed = cells * len(part.labels) + part.codes[present]
        cells = pd.factorize(crossed, sort=True)[0]
    row_of_cell = np.empty(cells.max(initial=-1) + 1, np.intp)
    row_of_cell[cells] = np.flatnonzero(present)
    labels = [
        sep.join(_r_text(part.labels[part.codes[row]]) for part in parts) for row in row_of_cell
    ]
    if len(set(labels)) < len(labels):
        raise ValueError("two combinations get the same label. Join them another way, as sep='_'")
    codes = np.full(len(present), -1)
    codes[present] = cells
    return Levels(codes, labels, declared=True)


def _r_text(label: Any) -> str:
    return str(label).upper() if isinstance(label, bool) else str(label)


def cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
    *,
    remember: Remember,
) -> Levels | Floats:
    """Say which interval each number is in. One that is in none becomes missing, as in R."""
    values = np.asarray(number(x), float)
    if np.size(breaks) == 1:
        ends = remember(lambda: _even_breaks(values, float(np.ravel(breaks)[0])))
    else:
        ends = np.sort(np.asarray(number(pd.Series(breaks)), float))
    if not (np.diff(ends) > 0).all():
        raise ValueError("the breaks must be distinct numbers")
    count = len(ends) - 1
    codes = np.searchsorted(ends, values, side="left" if right else "right") - 1
    if include_lowest and right:
        codes[values == ends[0]] = 0
    elif include_lowest:
        codes[values == ends[-1]] = count - 1
    codes[codes == count] = -1
    any_outside = ((codes < 0) & ~np.isnan(values)).any()
    if any_outside:
        warn(
            "values that are in no interval count as missing. To keep them, "
            "give include.lowest=TRUE, or breaks from -Inf to Inf."
        )
    if labels is False:
        if any_outside:
            raise ValueError("with labels=FALSE, every value must lie within the breaks")
        return np.where(codes < 0, np.nan, codes + 1)
    if labels is None:
        labels = _interval_labels(ends, dig_lab, right=right, include_lowest=include_lowest)
    names = _checked_labels(labels, count)
    return Levels(codes, names, declared=True, ordered=bool(ordered_result))


def _even_breaks(values: Floats, intervals: float) -> Floats:
    """Cut the range evenly, and move its ends out by a thousandth so that they lie within."""
    if not 2 <= intervals <= MOST_COLUMNS:
        raise ValueError(f"give the breaks, or a number of intervals from 2 to {MOST_COLUMNS:,}")
    finite = values[np.isfinite(values)]
    low = finite.min()
    high = finite.max()
    if low == high:
        raise ValueError("a constant cannot be cut")
    ends = np.linspace(low, high, int(intervals) + 1)
    ends[0] -= (high - low) / 1000
    ends[-1] += (high - low) / 1000
    return ends


def _interval_labels(ends: Floats, digits: int, *, right: bool, include_lowest: bool) -> list[str]:
    """Write the intervals with as many digits as it takes to tell their ends apart."""
    for precision in range(min(int(digits), 17), 18):
        texts = [f"{end + 0.0:.{precision}g}".replace("inf", "Inf") for end in ends]
        if len(set(texts)) == len(texts):
            break
    pattern = "({},{}]" if right else "[{},{})"
    labels = [pattern.format(texts[i], texts[i + 1]) for i in range(len(ends) - 1)]
    if include_lowest and right:
        labels[0] = "[" + labels[0][1:]
    elif include_lowest:
        labels[-1] = labels[-1][:-1] + "]"
    return labels
